# DeepSpeed's JSON, under Trainer. Its "auto" leaves a key to Trainer's arguments.
label: DeepSpeed
marks: zero_optimization\.|train_(micro_)?batch_size(_per_gpu)?=(auto|\d)|(bf|fp)16\.enabled
launches: true
serves: trainer
synonyms:
  deepspeed.: ""
  train_micro_batch_size_per_gpu: per_device_train_batch_size
  gradient_clipping: max_grad_norm
  bfloat16.enabled: bf16.enabled
names_files: [deepspeed, deepspeed_config_file]
defaults: {zero_optimization.stage: 0}
choices:
  zero_optimization.stage: ["0", "1", "2", "3"]
  bf16.enabled: ["yes", "no"]
  fp16.enabled: ["yes", "no"]
rows:
  - train_batch_size=* -> global_batch=*
  - bf16.enabled=no fp16.enabled=no -> precision=fp32
  - bf16.enabled=yes -> precision=bf16-mixed
  - fp16.enabled=yes -> precision=amp
last_rows:
  - deepspeed=yes -> framework=deepspeed strategy=ddp
  # Where the file itself is not at hand, its name may tell.
  - deepspeed=.*(zero|z|stage)[_-]?1.* -> strategy=zero1
  - deepspeed=.*(zero|z|stage)[_-]?2.* -> strategy=zero2
  - deepspeed=.*(zero|z|stage)[_-]?3.* -> strategy=zero3
  - deepspeed=.*offload[^/]* -> offload=optimizer
  - deepspeed=.*offload[^/]* -> offload=all if strategy=zero3
  - zero_optimization.stage=* -> framework=deepspeed
  - zero_optimization.stage=0 <-> strategy=ddp if framework=deepspeed
  - zero_optimization.stage=1 <-> strategy=zero1 if framework=deepspeed
  - zero_optimization.stage=2 <-> strategy=zero2 if framework=deepspeed
  - zero_optimization.stage=3 <-> strategy=zero3 if framework=deepspeed
  - zero_optimization.offload_optimizer.device=none zero_optimization.offload_param.device=none|no <-> offload=none|activations if framework=deepspeed offload=no
  - zero_optimization.cpu_offload=yes -> offload=optimizer
  - zero_optimization.offload_optimizer.device=cpu|nvme <-> offload=optimizer|optimizer\+activations if framework=deepspeed
  - zero_optimization.offload_param.device=none zero_optimization.offload_optimizer.device=cpu <-> offload=optimizer if framework=deepspeed
  - zero_optimization.offload_param.device=cpu|nvme <-> offload=all|all\+activations if strategy=zero3
  - zero_optimization.overlap_comm=* <-> overlap=* if framework=deepspeed
  - zero_optimization.reduce_bucket_size=auto -> auto_bucket=1 if framework=deepspeed
  - zero_optimization.reduce_bucket_size=* zero_optimization.reduce_bucket_size!=auto <-> bucket_elements=* if framework=deepspeed
  - optimizer.type=AdamW|Adam|FusedAdam|CPUAdam -> optimizer=fused-adam
  - optimizer.type=Lamb|FusedLamb -> optimizer=lamb
  - optimizer.type=Muon -> optimizer=muon
  - optimizer.type=SGD -> optimizer=sgd
assumes:
  - zero_optimization.offload_optimizer.device!=nvme zero_optimization.offload_param.device!=nvme
  - zero_optimization.offload_optimizer.device=cpu|nvme if strategy=zero3 offload=all.*
  - zero_optimization.offload_optimizer.pin_memory=|yes if offload=optimizer.*|all.*
  - zero_optimization.offload_param.pin_memory=|yes if offload=all.*
  - zero_optimization.contiguous_gradients=|yes if strategy=zero2|zero3
  - zero_optimization.use_multi_rank_bucket_allreduce=|yes if strategy=zero1|zero2
  - zero_optimization.reduce_scatter=|yes if strategy=zero3
notes:
  deepspeed=.*\W.*: >-
    The DeepSpeed file was not found, so its stage and offload are taken from its name. Give it with another --launch.
refuses:
  deepspeed=.*\W.* deepspeed!=.*(zero|z|stage)[_-]?[0-3].* zero_optimization.stage!=\d if given.strategy=no: >-
    names a DeepSpeed file that is not there. Give it with another --launch, or give --strategy.
  deepspeed_config_file=.*\W.* zero_optimization.stage!=\d if given.strategy=no: >-
    names a DeepSpeed file that is not there. Give it with another --launch, or give --strategy.
harmless: "optimizer\\.params|steps_per_print|wall_clock|zero_allow|zero_force|fp16\\.(?!fp16_master)|dump_state|deepspeed_config_file|\
  zero_optimization\\.(contiguous|use_multi_rank|allgather_partitions|reduce_scatter|round_robin|stage3_gather|gather_16|ignore_unused|\
  .*pin_memory|.*ratio=1$|(sub_group_size|stage3_max_.*)=1000000000$|allgather_bucket_size=[25]00000000$)"
writes: zero_optimization\.
