MODEL="/models/Meta-Llama-3-8B"
CUDA_VISIBLE_DEVICES=0,1,2,3 deepspeed --master_port 29501 train.py \
    --deepspeed ./scripts/stage3.json \
    --model_name_or_path $MODEL \
    --data_path ./data/mix.json \
    --bf16 True --tf32 True \
    --num_train_epochs 1 \
    --per_device_train_batch_size 2 \
    --gradient_accumulation_steps 8 \
    --evaluation_strategy "no" \
    --weight_decay 0. \
    --model_max_length 1024 \
    --gradient_checkpointing True \
    --optim adafactor \
    --report_to wandb
