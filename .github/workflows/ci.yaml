name: CI

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: .ci/run

  publish:
    if: github.ref_type == 'tag'
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Publish the images and the chart
        env:
          HOST: ${{ vars.REGISTRY_HOST }}
          TOKEN: ${{ github.token }}
        run: |
          : "${HOST:?Set the repository variable REGISTRY_HOST.}"
          docker login "$HOST" --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          helm registry login "$HOST" --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          make publish TAG="$GITHUB_REF_NAME" REGISTRY="$HOST/${GITHUB_REPOSITORY,,}"
