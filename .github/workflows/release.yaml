# A tag vX.Y.Z publishes the programs, the image, the chart and the manifests.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  test:
    uses: ./.github/workflows/ci.yaml

  build:
    strategy:
      matrix:
        include:
          - {platform: linux-amd64, runner: ubuntu-24.04}
          - {platform: linux-arm64, runner: ubuntu-24.04-arm}
          - {platform: darwin-arm64, runner: macos-15}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    env:
      PLATFORM: ${{ matrix.platform }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - if: runner.os == 'Linux'
        run: make image TAG="localhost/flattop:$PLATFORM" IMAGES="out/$PLATFORM"
      - if: runner.os != 'Linux'
        run: cargo build --locked --release
      - name: Pack the program
        run: |
          version=$(target/release/flattop --version)
          [[ $version == "flattop ${GITHUB_REF_NAME#v}" ]] || { echo "the tag $GITHUB_REF_NAME holds $version"; exit 1; }
          mkdir -p out/files
          tar -czf "out/files/flattop-$GITHUB_REF_NAME-$PLATFORM.tar.gz" LICENSE -C target/release flattop
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.platform }}
          path: out

  publish:
    needs: [test, build]
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          path: out
          merge-multiple: true
      - name: Name the image
        run: printf '%s\n' "IMAGE=ghcr.io/${GITHUB_REPOSITORY,,}" "VERSION=${GITHUB_REF_NAME#v}" >>"$GITHUB_ENV"
      - name: Write the chart, the manifests and the notes
        run: |
          sed -i "s|localhost/flattop|$IMAGE|" charts/flattop/values.yaml manifests/controller.yaml
          helm package charts/flattop --destination out/files
          for definition in crds/*.yaml; do echo --- && cat "$definition"; done >out/files/crds.yaml
          kubectl kustomize manifests >out/files/flattop.yaml
          (cd out/files && sha256sum -- * >../SHA256SUMS && mv ../SHA256SUMS .)
          awk -v version="$VERSION" '$1 == "##" { wanted = $2 == version; next } wanted' CHANGELOG.md >out/notes.md
          [[ -s out/notes.md ]] || { echo "CHANGELOG.md has no section $VERSION"; exit 1; }
      - name: Push the image and the chart
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          for platform in linux-amd64 linux-arm64; do
            docker load --input "out/$platform/flattop.tar"
            docker tag "localhost/flattop:$platform" "$IMAGE:$VERSION-$platform"
            docker push "$IMAGE:$VERSION-$platform"
          done
          docker buildx imagetools create --tag "$IMAGE:$VERSION" "$IMAGE:$VERSION"-linux-{amd64,arm64}
          helm push "out/files/flattop-$VERSION.tgz" "oci://$IMAGE/charts"
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --notes-file out/notes.md out/files/*
