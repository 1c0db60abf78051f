#!/bin/bash
# A mixture of experts. Don't run this on the login node.
export CUDA_DEVICE_MAX_CONNECTIONS=1

GPUS_PER_NODE=8
MASTER_ADDR=${MASTER_ADDR:-"localhost"}
NNODES=${SLURM_NNODES:-"4"}
NODE_RANK=${RANK:-"0"}
WORLD_SIZE=$(($GPUS_PER_NODE*$NNODES))
CHECKPOINTS=$1  # where it's saved
TOKENIZER=$2
mkdir -p "$(dirname "$CHECKPOINTS")"

LAUNCH=(
    --nproc_per_node $GPUS_PER_NODE
    --nnodes $NNODES
    --node_rank $NODE_RANK
    --master_addr $MASTER_ADDR
)
MODEL_ARGS=(
    --use-mcore-models --disable-bias-linear --swiglu
    --seq-length 4096 --max-position-embeddings 32768
    --num-layers 16  # half of the full model's
    --hidden-size 2048
    --ffn-hidden-size 7168
    --num-attention-heads 16
    --group-query-attention --num-query-groups 4
    --attention-dropout 0.0 --hidden-dropout 0.0
    --normalization RMSNorm --position-embedding-type rope
    --untie-embeddings-and-output-weights
    # --fp8-format e4m3
)
MOE_ARGS=(
    --num-experts 8 --moe-router-topk 2
    --moe-router-load-balancing-type aux_loss --moe-aux-loss-coeff 1e-2
    --moe-grouped-gemm --moe-permute-fusion
    --moe-token-dispatcher-type alltoall
    --moe-expert-capacity-factor 1.25
)
TRAINING_ARGS=(--micro-batch-size 1 --global-batch-size $((WORLD_SIZE * 4)) --lr 1e-4 --train-iters 500 --clip-grad 1.0 --bf16)
SPLIT_ARGS=(
    --tensor-model-parallel-size 1
    --pipeline-model-parallel-size 4
    --expert-model-parallel-size 8
    --num-layers-per-virtual-pipeline-stage 2
    --sequence-parallel --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather
)
DTYPE="fp8"
if [[ "$DTYPE" == "fp8" ]]; then
    TRAINING_ARGS+=(
        "--fp8-format hybrid"
        "--fp8-param-gather"
    )
else
    TRAINING_ARGS+=(--recompute-activations)
fi
if [ -n "${WANDB_API_KEY}" ]; then
    TRAINING_ARGS+=(--wandb-project ${WANDB_PROJECT:-"experts"})
fi

torchrun ${LAUNCH[@]} pretrain_gpt.py \
    ${MODEL_ARGS[@]} "${MOE_ARGS[@]}" \
    ${TRAINING_ARGS[@]} ${SPLIT_ARGS[@]} \
    --tokenizer-type Llama2Tokenizer --tokenizer-model ${TOKENIZER} --save $CHECKPOINTS --split 99,1,0 \
    2>&1 | tee train.log
