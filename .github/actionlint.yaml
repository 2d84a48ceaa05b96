self-hosted-runner:
  labels: [mi35x, mi300x]
config-variables: [GPU_RUNNERS]
