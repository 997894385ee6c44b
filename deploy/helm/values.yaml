image:
  # Where you pushed the image that deploy/Dockerfile builds.
  repository: roundel
  # cpu, gpu or ray.
  variant: cpu
  # By default <the chart's appVersion>-<variant>.
  tag: ""
  pullPolicy: IfNotPresent

driver:
  # A bash script. TOTAL_SLOTS is the sum of the hostfile's slots.
  command: >-
    horovodrun -np "$TOTAL_SLOTS" --hostfile /horovod/generated/hostfile
    python /horovod/examples/tensorflow2/tensorflow2_mnist.py

worker:
  # The driver runs ranks too, so there is one host more than this.
  number: 2

# The number of ranks per pod. 0 means one for each nvidia.com/gpu in resources.limits, or else 1.
slots: 0

ssh:
  port: 2222
  # The key files, encoded as Base64. Without them, each run gets a new key pair.
  privateKey: ""
  publicKey: ""

# How long the driver and the workers wait for each other.
startTimeoutSeconds: 1800

# The size of /dev/shm. The part in use counts towards the pod's memory.
shmSize: 2Gi

# Variables for every pod, as NAME: value.
env: {}

# The remaining values apply to every pod, and have the same names as in Kubernetes.
resources: {}
envFrom: []
volumes: []
volumeMounts: []
imagePullSecrets: []
nodeSelector: {}
tolerations: []
affinity: {}
serviceAccountName: ""
# How long the ranks get to save a checkpoint when a pod is evicted or deleted.
terminationGracePeriodSeconds: 30
runtimeClassName: ""
schedulerName: ""
priorityClassName: ""
# With the host's network, each pod needs a node of its own.
hostNetwork: false
podLabels: {}
podAnnotations: {}
# Any user id works. Where the cluster chooses the ids, as OpenShift does, set all three to null.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  # Otherwise Kubernetes changes the ownership of every file of a data set at every start.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  capabilities:
    drop: [ALL]
