# Helm 4 takes a post-renderer only as a plugin. See docs/tasks/cert-manager.md.
apiVersion: v1
type: postrenderer/v1
name: gatehouse
version: 1.0.0
runtime: subprocess
runtimeConfig:
  platformCommand:
    - command: gatehouse
