name: Install
description: The project, its test and lint tools, and the CPU build of torch

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: "3.11"
        cache: pip
    - shell: bash
      run: |
        pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
        pip install -e ".[test,lint,triton,transformers]"
