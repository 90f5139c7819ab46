name: Fingerprints

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency: fingerprints

env:
  FINGERPRINT_DIRECTORY: python/sublayers/adapters/fingerprints

jobs:
  # It imports releases that nobody has reviewed, so it has no write permission.
  record:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      PIP_NO_CACHE_DIR: "1"
      SUBLAYERS_SKIP_CUDA_BUILD: "1"
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: |
            3.12
            3.15
      - name: Unpin the speech and genomics toolkits
        run: sed -i -E 's/^(borzoi-pytorch|enformer-pytorch|espnet|nemo-toolkit|speechbrain)==.*/\1/' tests/speech-hosts.txt
      - run: make fingerprints
      - name: Record NeMo, which needs a torch with TorchScript
        if: ${{ !cancelled() }}
        run: |
          rm -rf .venv # The runner's disk is too small for two builds of torch.
          make fingerprints-nemo
      # The families that passed are proposed even if another one failed.
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: fingerprints
          path: ${{ env.FINGERPRINT_DIRECTORY }}/*.json

  propose:
    needs: record
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    permissions:
      contents: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v7
      - uses: actions/download-artifact@v8
        with:
          name: fingerprints
          path: ${{ env.FINGERPRINT_DIRECTORY }}
      - name: Open or update the pull request
        env:
          GH_TOKEN: ${{ github.token }}
          BRANCH: record-fingerprints
          TITLE: Record the fingerprints of new releases
          BODY: >-
            The tests of these classes pass fused on the releases named in the diff. Before merging, read what
            changed in each class, because the tests do not cover a new option that is off by default.
        run: |
          if git diff --quiet; then exit 0; fi
          git config user.name "github-actions[bot]"
          git config user.email "41898282+github-actions[bot]@users.noreply.github.com"
          git switch --create "$BRANCH"
          git commit --all --message "$TITLE" --message "$BODY"
          git push --force origin "$BRANCH"
          if [ "$(gh pr list --head "$BRANCH" --json number --jq length)" = 0 ]; then
            gh pr create --head "$BRANCH" --title "$TITLE" --body "$BODY"
          fi
