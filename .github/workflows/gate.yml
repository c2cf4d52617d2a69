name: Benchmark gate

on: pull_request

permissions:
  contents: read
  pull-requests: write

concurrency:
  group: gate-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gate:
    # No GPU is needed. To time on a runner that has some, leave out --gpubench-dry-run and --gpus.
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          # This checks out the pull request's merge commit, whose first parent is the base.
          # --gpubench-bisect needs the commits in between.
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install -e '.[all]'
      - name: Gate
        run: >-
          pytest benches --gpubench-dry-run --gpus 2 --gpubench-against=HEAD^1 --gpubench-bisect
          --gpubench-markdown=gate.md --gpubench-json=gate.json --junitxml=gate.xml
      - name: Comment
        # A fork's token cannot write. Its table is in the job summary.
        if: >-
          !cancelled() && hashFiles('gate.md') != ''
          && github.event.pull_request.head.repo.full_name == github.repository
        env:
          GH_TOKEN: ${{ github.token }}
          PULL_REQUEST: ${{ github.event.pull_request.html_url }}
        run: gh pr comment "$PULL_REQUEST" --body-file gate.md --edit-last --create-if-none
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: gate
          path: gate.*
