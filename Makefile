# Each target installs the tools that it needs into .tools. The work is done by the scripts in hack/.
.DEFAULT_GOAL := help
.PHONY: help demo test lint simulate fuzz run bench image manifests
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "  make %-10s %s\n", $$1, $$2 }' Makefile

demo: ## Tour Gatehouse on a throwaway cluster (DEMO_MODE=local: without pods, as when not root)
	@hack/demo

test: ## Run the tests (TIERS="unit integration" selects; hack/test lists them)
	@hack/test

lint: ## Check the Rust, the chart, the scripts, the workflows and the licenses
	@hack/lint

simulate: ## Simulate the CA in 30,000 worlds (SEEDS=FROM..TO picks others)
	@SEEDS=$${SEEDS:-0..30000} cargo test --locked --lib simulation:: -- --nocapture

fuzz: ## Fuzz the parsers for ten minutes (FUZZ_SECONDS changes that)
	@hack/fuzz

run: ## Run a control plane and the operator until Ctrl-C (ARGS adds flags)
	@hack/run $(ARGS)

bench: ## Measure the release build on a throwaway cluster (needs root)
	@hack/bench

image: ## Write target/image.tar, a docker-archive of localhost/gatehouse:dev
	@hack/image

manifests: ## Render manifests/install.yaml from the chart
	@hack/tools helm
	@PATH="$(CURDIR)/.tools/bin:$$PATH" hack/render-manifests
