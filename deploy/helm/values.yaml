image:
  # Where you pushed the image that deploy/Dockerfile builds.
  repository: roundel
  # cpu, gpu or ray.
  variant: cpu
  # By default <the chart's appVersion>-<variant>.
  tag: ""
  pullPolicy: IfNotPresent

driver:
  # Text for bash. TOTAL_SLOTS is the sum of the hostfile's slots.
  command: >-
    horovodrun -np "$TOTAL_SLOTS" --hostfile /horovod/generated/hostfile
    python /horovod/examples/tensorflow2/tensorflow2_mnist.py

worker:
  # The driver runs ranks too, so there is one host more than this.
  number: 2

# The ranks of each pod. 0 means one for each nvidia.com/gpu in resources.limits, or else 1.
slots: 0

ssh:
  port: 2222
  # The Base64 of each file. Without them, each run gets a new pair.
  privateKey: ""
  publicKey: ""

# How long the driver and the workers wait for each other.
startTimeoutSeconds: 1800

# The size of /dev/shm. What is used of it counts towards the pod's memory.
shmSize: 2Gi

# Variables for every pod, as NAME: value.
env: {}

# The rest goes to every pod, under Kubernetes' own names.
resources: {}
envFrom: []
volumes: []
volumeMounts: []
imagePullSecrets: []
nodeSelector: {}
tolerations: []
affinity: {}
serviceAccountName: ""
terminationGracePeriodSeconds: 30
podAnnotations: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  # Otherwise every start goes through every file of a data set.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  capabilities:
    drop: [ALL]
