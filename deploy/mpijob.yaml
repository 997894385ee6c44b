# The TensorFlow example as a job of Kubeflow's MPI Operator. Put your image's name in both places.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: mnist
spec:
  slotsPerWorker: 1
  sshAuthMountPath: /home/horovod/.ssh
  runPolicy:
    cleanPodPolicy: Running
    backoffLimit: 0
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      restartPolicy: Never
      template:
        spec:
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: launcher
              image: roundel:0.1.0-cpu
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              command:
                - bash
                - -c
                - |
                  trap 'exit 143' TERM
                  hosts=(--hostfile /etc/mpi/hostfile --ssh-port 2222)
                  # The workers and their DNS names may appear later than the launcher.
                  until horovodrun --check-hosts "${hosts[@]}"; do sleep 5; done
                  exec horovodrun -np 2 "${hosts[@]}" \
                    python /horovod/examples/tensorflow2/tensorflow2_mnist.py
    Worker:
      replicas: 2
      template:
        spec:
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: worker
              image: roundel:0.1.0-cpu
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              # The operator's key is also the host key. Its folder is writable for all.
              command: [/usr/sbin/sshd, -De, -p, "2222", -h, /home/horovod/.ssh/id_rsa,
                        -o, StrictModes=no, -o, PidFile=none, -o, UsePAM=no,
                        -o, AuthenticationMethods=publickey]
              # When sshd exits, the pod's ranks are killed. So first tell horovodrun through its
              # agent that the job must end, and wait until the ranks have saved and exited.
              lifecycle:
                preStop:
                  exec:
                    command:
                      - bash
                      - -c
                      - |
                        keepers=$(grep -lx hvd-keeper /proc/[0-9]*/comm | cut -d / -f 3)
                        for keeper in $keepers; do kill -TERM "$keeper"; done
                        for keeper in $keepers; do
                          while grep -qsv ') Z' "/proc/$keeper/stat"; do sleep 0.1; done
                        done
              volumeMounts:
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: 2Gi}
