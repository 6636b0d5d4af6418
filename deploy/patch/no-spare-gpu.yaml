# Replaces engines one at a time, each on the GPU that the last gave up. It needs two replicas or more.
spec:
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  minReadySeconds: 30  # the routers warm a new engine before the next old one goes
  progressDeadlineSeconds: 2000  # a drain, and then a model's loading
