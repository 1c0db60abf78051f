# The flags of Megatron-LM's pretrain_gpt.py.
label: Megatron-LM
marks: (tensor|pipeline|expert)_model_parallel_size=|num_layers=|global_batch_size=|use_distributed_optimizer=
extends: [torchrun]
synonyms:
  padded_vocab_size: vocab_size
  fp8: fp8_format
  num_moe_experts: num_experts
  tensor_parallel_size: tensor_model_parallel_size
  pipeline_parallel_size: pipeline_model_parallel_size
defaults:
  bf16: false
  swiglu: false
  normalization: LayerNorm
  untie_embeddings_and_output_weights: false
  hidden_dropout: 0.1
  attention_dropout: 0.1
  use_distributed_optimizer: false
  overlap_grad_reduce: false
  sequence_parallel: false
  tp_comm_overlap: false
  overlap_moe_expert_parallel_comm: false
  moe_shared_expert_overlap: false
  fp8_param_gather: false
  num_workers: 2
  recompute_granularity: none
  optimizer_cpu_offload: false
  optimizer: adam
rows:
  - -> framework=megatron
  - swiglu=no num_layers=yes -> model=gpt
  - swiglu=yes num_layers=yes -> model=llama
  - multi_latent_attention=yes -> model=deepseek-v3
  - num_layers=* -> layers=*
  - hidden_size=* -> hidden=*
  - num_attention_heads=* -> heads=* kv_heads=*
  - group_query_attention=yes num_query_groups=* -> kv_heads=*
  - kv_channels=* multi_latent_attention=no -> head_dim=*
  - ffn_hidden_size=* -> ffn=*
  - untie_embeddings_and_output_weights=no -> tied=yes if layers=yes
  - untie_embeddings_and_output_weights=yes -> tied=no if layers=yes
  - tokenizer_type=GPT2BPETokenizer -> vocab=50257
  - vocab_file=.*gpt2.* -> vocab=50257
  - tokenizer_type=Llama2Tokenizer -> vocab=32000
  - tokenizer_model=.*llama-?_?3.* -> vocab=128256
  - tokenizer_model=.*qwen.* -> vocab=151936
  - vocab_size=* -> vocab=*
  - num_experts=* -> experts=*
  - moe_router_topk=* -> top_k=* if experts=yes
  - moe_ffn_hidden_size=* -> ffn=* if experts=yes
  - mtp_num_layers=* <-> mtp=* if mtp!=0
  - seq_length=* <-> seq_len=*
  - micro_batch_size=* <-> batch_per_gpu=*
  - global_batch_size=* <-> global_batch=*
  - micro_batch_size=yes global_batch_size=no -> accumulation=1
  - train_samples=* -> samples=*
  - train_iters=* -> steps=*
  - bf16=no fp16=no <-> precision=fp32
  - fp16=yes bf16=no <-> precision=amp
  - bf16=yes fp8_format=null|no <-> precision=bf16-mixed
  - bf16=yes fp8_format=hybrid|e4m3 <-> precision=fp8
  - bf16=yes fp4_format=e2m1 <-> precision=nvfp4
  - tensor_model_parallel_size=* <-> tp=*
  - pipeline_model_parallel_size=* <-> pp=*
  - context_parallel_size=* <-> cp=*
  - expert_model_parallel_size=* <-> ep=*
  - expert_tensor_parallel_size=* <-> etp=* if ep!=no|1
  - expert_tensor_parallel_size=no tensor_model_parallel_size=* -> etp=* if ep!=no|1
  - sequence_parallel=no <-> sequence_parallel=no
  - sequence_parallel=yes <-> sequence_parallel=yes if tp!=no|1
  - tp_comm_overlap=no <-> tp_overlap=no
  - tp_comm_overlap=yes <-> tp_overlap=yes if tp!=no|1
  # It takes only one of these three.
  - num_layers_per_virtual_pipeline_stage=* -> layers_per_stage=* if pp!=no|1
  - pipeline_model_parallel_layout=* num_virtual_stages_per_pipeline_rank=null|no num_layers_per_virtual_pipeline_stage=null|no <-> stage_layout=* if pp!=no|1
  - num_virtual_stages_per_pipeline_rank=* pipeline_model_parallel_layout=null|no num_layers_per_virtual_pipeline_stage=null|no <-> virtual_stages=* if pp!=no|1 virtual_stages!=1 stage_layout=no
  - num_virtual_stages_per_pipeline_rank=null|no pipeline_model_parallel_layout=null|no num_layers_per_virtual_pipeline_stage=null|no <-> virtual_stages=1 if virtual_stages=1 stage_layout=no
  - -> dispatcher=alltoall if ep!=no|1
  - moe_token_dispatcher_type=alltoall <-> dispatcher=alltoall if ep!=no|1
  - moe_token_dispatcher_type=allgather|alltoall_seq -> dispatcher=alltoall if ep!=no|1
  - moe_token_dispatcher_type=flex <-> dispatcher=deepep if ep!=no|1
  - moe_router_force_load_balancing=yes -> expert_imbalance=1 if ep!=no|1
  - overlap_moe_expert_parallel_comm=* <-> ep_overlap=* if ep!=no|1
  - moe_shared_expert_overlap=* <-> shared_overlap=* if ep!=no|1
  - use_distributed_optimizer=no <-> strategy=ddp
  - use_distributed_optimizer=yes <-> strategy=zero1
  - use_megatron_fsdp=yes -> strategy=fsdp
  - use_torch_fsdp2=yes -> strategy=fsdp
  - fp8_param_gather=* <-> fp8_param_gather=* if precision=fp8
  - distributed_backend=* <-> backend=* if backend!=nccl
  - num_workers=* <-> workers=* if loader_ms_per_sample=yes
  - num_distributed_optimizer_instances=* <-> copies=* if strategy=zero1 copies!=1
  - -> sharding=hybrid if copies!=no|1
  - overlap_grad_reduce=no overlap_param_gather=no <-> overlap=no if strategy=ddp|zero1
  - overlap_grad_reduce=yes <-> overlap=yes if strategy=ddp|zero1
  - optimizer=adam <-> optimizer=fused-adam
  - optimizer=sgd <-> optimizer=sgd
  - optimizer=muon|dist_muon <-> optimizer=muon
  - clip_grad=0 <-> clip=no
  - clip_grad=yes -> clip=yes
  - optimizer_cpu_offload=no <-> offload=none
  - optimizer_cpu_offload=yes <-> offload=optimizer
  - recompute_granularity=null|no recompute_method=null|no recompute_num_layers=null|no <-> recompute=none
  - checkpoint_activations=yes -> recompute=full
  - recompute_activations=yes -> recompute=selective
  - recompute_granularity=selective <-> recompute=selective
  - recompute_granularity=full <-> recompute=full
  - attention_backend=unfused|local <-> attention=unfused
  - attention_backend=flash|fused -> attention=flash
  - cross_entropy_loss_fusion=yes cross_entropy_fusion_impl=te -> fused_loss=yes
assumes:
  - recompute_modules=core_attn|no if recompute=selective experts=no
  - recompute_method=uniform recompute_num_layers=1 if recompute=full
  - recompute_method=null|no recompute_num_layers=null|no if recompute=selective
  - overlap_param_gather=no fp8_param_gather=no if strategy=ddp
  - overlap_param_gather=no if overlap=no
  - tp_comm_overlap=no if tp=no|1
  - num_virtual_stages_per_pipeline_rank=null|no num_layers_per_virtual_pipeline_stage=null|no pipeline_model_parallel_layout=null|no if pp=no|1
  - overlap_param_gather=yes if overlap=yes strategy=zero1
  - accumulate_allreduce_grads_in_fp32=no if precision=amp
  - moe_permute_fusion=yes if experts=yes
  - expert_tensor_parallel_size=null|no if experts=yes ep=no|1 tp!=no|1
  - moe_token_dispatcher_type!=allgather if ep!=no|1
  - hidden_dropout=0|no attention_dropout=0|no if model!=gpt(?!-oss).*
  - hidden_dropout=0.1|yes attention_dropout=0.1|yes if model=gpt(?!-oss).*
  - normalization=LayerNorm disable_bias_linear=no if model=gpt
  - normalization=RMSNorm disable_bias_linear=yes if model=llama
  - use_precision_aware_optimizer=yes if offload=optimizer
  - moe_layer_freq=1|no if model!=deepseek.*|kimi.*
  - moe_shared_expert_intermediate_size=no if model=llama|gpt
  - ffn_hidden_size=|18432 moe_shared_expert_intermediate_size=|2048 moe_layer_freq=|\W*0\]\*3\+.* if model=deepseek-v3
  - q_lora_rank=|1536 kv_lora_rank=|512 qk_head_dim=|128 qk_pos_emb_head_dim=|64 v_head_dim=|128 if model=deepseek-v3
  - recompute_modules=mla_up_proj,moe_act,layernorm|.*mla_up.* if recompute=selective experts=yes attention!=unfused model=deepseek.*|kimi.*
  - recompute_modules=moe_act,layernorm|(?!.*(mlp|moe\b)).*moe_act.* if recompute=selective experts=yes attention!=unfused
adds:
  - env.cuda_device_max_connections=1 if tp!=no|1
  - env.cuda_device_max_connections=1 if cp!=no|1
  - moe_router_dtype=fp32 if dispatcher=deepep ep!=no|1
  - moe_grouped_gemm=yes if experts=yes
  - transformer_impl=transformer_engine
notes:
  moe_token_dispatcher_type=no if ep!=no|1 given.dispatcher=no: >-
    Tokens are taken to travel by all-to-all, as in Megatron Core 0.21. Release 0.16 gathers them by default, which is not modelled.
  moe_grouped_gemm=no if experts=yes: >-
    The experts' matmuls are taken to be grouped, as in Megatron Core 0.21. Release 0.16 needs --moe-grouped-gemm for that.
  num_layers=yes if vocab=no model=llama|gpt given.model=no: >-
    The vocabulary's size comes from your tokenizer, so a usual one is assumed. Give yours as --vocab.
harmless: "max_position|position_embedding_type|use_rotary|no_position|rotary_|use_mcore|use_flash_attn|seq_length|\
  no_(load|save|create_attention|mmap|check|async|one_logger)|manual_gc|mock|finetune|vocab_|merge|norm_eps|\
  moe_(router_(load|pre_softmax|score|enable|bias|topk_sc|dtype=fp32)|aux|z_loss|enable_deepep|flex_dispatcher_backend=deepep|per_layer)|\
  fp8_(amax|margin|interval|recipe=(delayed|tensorwise))|attention_softmax|apply_(layernorm|query)|\
  accumulate_allreduce|calculate_per_token|make_vocab|timing_|async_save|auto_detect|dist_ckpt|cp_comm_type=p2p$|\
  account_for|fp4_recipe=nvfp4|mscale|num_query_groups|group_query|eod_|tiktoken|mtp_loss_scal|normalization=RMSNorm|\
  disable_bias_linear|(no_)?data_(parallel_random|sharding)|exit_|adlr_|rerun_mode|override_opt|use_checkpoint_opt"
writes: (?!nproc|nnodes|node_rank|master)
command: torchrun {torchrun} pretrain_gpt.py "${MODEL_ARGS[@]}" "${DATA_ARGS[@]}" {megatron}
switches: true
