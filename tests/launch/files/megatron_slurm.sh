#!/bin/bash
#SBATCH --nodes=2 --exclusive
#SBATCH --gpus-per-node=8   # a whole node
#SBATCH -J gpt

DATE=`date +'%y-%m-%d'`
SIZE=${SIZE:-medium}
TP=$1
case $SIZE in
  small|tiny) LAYERS=12; HIDDEN=768 ;;
  "medium")
    LAYERS=24; HIDDEN=2048
    ;;
  *) echo "unknown size (try small)"; exit 1 ;;
esac
if [ $LAYERS -gt 30 ]; then MICRO=1
elif [ $LAYERS -gt 20 ]; then MICRO=2
else MICRO=4
fi
[ "$SIZE" = medium ] && RECOMPUTE="--recompute-granularity full --recompute-method block --recompute-num-layers 6"
[ "$SIZE" = medium ] || RECOMPUTE=""

options=" \
    --tensor-model-parallel-size $TP \
    --num-layers ${LAYERS} --hidden-size $HIDDEN --num-attention-heads $(( HIDDEN / 128 )) \
    --seq-length 2048 --micro-batch-size $MICRO --global-batch-size=64 \
    --train-samples 100000 --vocab-file gpt2-vocab.json --tensorboard-dir logs/$DATE \
    --fp16 ${RECOMPUTE} ${EXTRA_ARGS}"
run_cmd="python -u ${DIR}/pretrain_gpt.py $@ ${options}"

srun -l --container-image "nvcr.io/nvidia/pytorch:24.01-py3" --output=$DIR/logs/%x_%j.log sh -c "${run_cmd}"
