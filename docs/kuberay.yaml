# A cluster for KubeRay: a head that only drives, and workers of four GPUs. Accepted by KubeRay's schema, but never run.
# Replace each REPLACE. The image has scalesweep, your script's packages, bash and wget.
#
#   kubectl apply -f kuberay.yaml
#   kubectl port-forward service/scalesweep-head-svc 8265 &
#   ray job submit --address http://localhost:8265 --working-dir . -- scalesweep tune --in-place -- python train.py
#
# A pod allows no overlay, so a script needs --in-place. The dataset is mounted read-only, and a job's folder is a copy.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: scalesweep
spec:
  headGroupSpec:
    rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
    template:
      spec:
        serviceAccountName: REPLACE  # it may write to the bucket
        containers:
          - name: head
            image: REPLACE
            env:
              - {name: SCALESWEEP_RESULTS, value: "s3://REPLACE/results"}  # so that they outlast the pod
            resources:
              limits: {cpu: "4", memory: 16Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 1  # KubeRay does not tell a sweep which workers it could add
      maxReplicas: 2
      rayStartParams: {object-store-memory: "268435456"}
      template:
        spec:
          containers:
            - name: worker
              image: REPLACE
              env:
                - {name: RAY_worker_niceness, value: "0"}
              resources:
                limits: {cpu: "32", memory: 128Gi, nvidia.com/gpu: "4"}
              securityContext:
                capabilities: {add: [SYS_PTRACE]}  # to find the costly lines
              volumeMounts:
                - {name: data, mountPath: /data, readOnly: true}
                - {name: shared-memory, mountPath: /dev/shm}  # loader workers pass their batches through it
          volumes:
            - {name: data, persistentVolumeClaim: {claimName: REPLACE}}
            - {name: shared-memory, emptyDir: {medium: Memory}}
