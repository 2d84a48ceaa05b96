name: Install
description: The project, its test and lint tools, and the CPU build of torch

inputs:
  torch:
    description: The release of torch
    default: "2.13.0"

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: "3.11"
        cache: pip
    - shell: bash
      env:
        TORCH: ${{ inputs.torch }}
      run: |
        pip install "torch==$TORCH" --index-url https://download.pytorch.org/whl/cpu
        pip install -e ".[test,lint,triton,transformers]"
