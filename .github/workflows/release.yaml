# On a tag such as v1.2.3, publishes OWNER/gatehouse:1.2.3 and the chart OWNER/charts/gatehouse.
# The repository variable CONTAINER_REGISTRY holds the host of GitHub's container registry.
name: Release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+*"]

permissions:
  contents: read

env:
  REGISTRY: ${{ vars.CONTAINER_REGISTRY }}

jobs:
  ci:
    uses: ./.github/workflows/ci.yaml

  names:
    runs-on: ubuntu-24.04
    outputs:
      owner: ${{ steps.names.outputs.owner }}
      version: ${{ steps.names.outputs.version }}
    steps:
      - uses: actions/checkout@v4
      - id: names
        run: |
          version=${GITHUB_REF_NAME#v}
          if ! grep -qxF "version = \"$version\"" Cargo.toml; then
            echo "::error::The tag is $GITHUB_REF_NAME, and Cargo.toml has another version"
            exit 1
          fi
          {
            echo "owner=${REGISTRY:?set the repository variable CONTAINER_REGISTRY}/${GITHUB_REPOSITORY_OWNER,,}"
            echo "version=$version"
          } >>"$GITHUB_OUTPUT"

  # Each on its own kind of machine, since compiling under emulation is many times slower.
  image:
    needs: [ci, names]
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    permissions:
      contents: read
      packages: write
    env:
      IMAGE: ${{ needs.names.outputs.owner }}/gatehouse:${{ needs.names.outputs.version }}-${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
      - uses: docker/login-action@v3
        with:
          registry: ${{ env.REGISTRY }}
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - run: |
          docker build --tag "$IMAGE" --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
          docker run --rm "$IMAGE" --version
          docker push "$IMAGE"

  publish:
    needs: [names, image]
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: write
    env:
      OWNER: ${{ needs.names.outputs.owner }}
      VERSION: ${{ needs.names.outputs.version }}
    steps:
      - uses: actions/checkout@v4
      # Helm reads Docker's credentials too.
      - uses: docker/login-action@v3
        with:
          registry: ${{ env.REGISTRY }}
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - name: Join the images
        run: docker buildx imagetools create --tag "$OWNER/gatehouse:$VERSION" "$OWNER/gatehouse:$VERSION"-{amd64,arm64}
      - name: Push the chart, pointed at that image
        run: |
          hack/tools helm
          sed -i "s|repository: localhost/gatehouse|repository: $OWNER/gatehouse|" charts/gatehouse/values.yaml
          .tools/bin/helm package charts/gatehouse --version "$VERSION" --app-version "$VERSION"
          .tools/bin/helm push "gatehouse-$VERSION.tgz" "oci://$OWNER/charts"
