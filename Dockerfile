# `docker build .` compiles the binary. `make image` compiles it outside, where the build cache is,
# and passes SOURCE=prebuilt with a context that holds just that binary.
ARG SOURCE=compiled

FROM rust:1.95-bookworm AS compiled
WORKDIR /src
COPY . .
RUN cargo rustc --locked --release --bin gatehouse -- -C target-feature=+crt-static \
    && cp target/release/gatehouse /gatehouse

FROM scratch AS prebuilt
COPY gatehouse /gatehouse

FROM ${SOURCE} AS binary

FROM scratch
COPY --from=binary /gatehouse /gatehouse
USER 65532:65532
ENTRYPOINT ["/gatehouse"]
