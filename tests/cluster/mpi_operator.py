"""Stands in for Kubeflow's MPI Operator: makes the objects that it would make of an MPIJob.

It follows the operator's pkg/controller/mpi_job_controller.go, for version v2beta1 and Open MPI.
"""

import copy


def objects_of(mpijob, namespace, private_key, public_key):
    """Returns the launcher's Job, and a list of the other objects."""
    name, spec = mpijob["metadata"]["name"], mpijob["spec"]
    roles, service, labels = spec["mpiReplicaSpecs"], f"{name}-worker", {"mpijob": name}
    workers = [f"{service}-{index}" for index in range(roles["Worker"]["replicas"])]

    def mount(pod, volume, path):
        pod.setdefault("volumes", []).append(volume)
        mounts = pod["containers"][0].setdefault("volumeMounts", [])
        mounts.append({"name": volume["name"], "mountPath": path})

    def pod_of(role, hostname):
        pod = copy.deepcopy(roles[role]["template"]["spec"])
        restart = roles[role].get("restartPolicy", "Never")
        pod.update(hostname=hostname, subdomain=service, restartPolicy=restart)
        mount(pod, {"name": "ssh-auth", "secret": {"secretName": name}}, spec["sshAuthMountPath"])
        return {"metadata": {"name": hostname, "labels": labels}, "spec": pod}

    def core(kind, object_name, **fields):
        return {"apiVersion": "v1", "kind": kind, "metadata": {"name": object_name}, **fields}

    launcher = pod_of("Launcher", f"{name}-launcher")
    mount(launcher["spec"], {"name": "mpi-job-config", "configMap": {"name": name}}, "/etc/mpi")
    job = {"backoffLimit": spec["runPolicy"]["backoffLimit"], "template": launcher}
    slots = spec["slotsPerWorker"]
    hostfile = "".join(f"{worker}.{service}.{namespace}.svc slots={slots}\n" for worker in workers)
    keys = {"id_rsa": private_key, "id_rsa.pub": public_key, "authorized_keys": public_key}
    return core("Job", f"{name}-launcher", apiVersion="batch/v1", spec=job), [
        core("Service", service, spec={"clusterIP": "None", "selector": labels}),
        core("ConfigMap", name, data={"hostfile": hostfile}),
        core("Secret", name, stringData=keys),
        *(core("Pod", worker, **pod_of("Worker", worker)) for worker in workers),
    ]
