# Gemma-2-27B on pairs of GPUs with 40 GB or more, scaled by queue depth.
# The model is gated. Accept its licence on Hugging Face, then:
#   kubectl create secret generic hf-token --from-literal=token="$HF_TOKEN"
model: google/gemma-2-27b-it
served_model_name: gemma27b
engine:
  max_model_len: 8192
  max_num_seqs: 64  # more than this wait, and the queue is what adds replicas
pools:
  gpu:
    device: cuda
    tensor_parallel_size: 2  # so each pod asks for two GPUs
    min_replicas: 1
    max_replicas: 8
    target_queue_depth: 4
    image: kvferry:0.1.0-cuda
    pod:
      resources:
        # Memory: the host tier, each rank's swap space, and the processes. Disk: 51 GiB of weights.
        requests: {cpu: 8, memory: 72Gi, ephemeral-storage: 60Gi}
        limits: {memory: 72Gi}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
cache:
  host_size: 32GiB  # in each pod
secrets:
  hubToken: {name: hf-token}
