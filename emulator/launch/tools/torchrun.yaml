# torchrun, Slurm and the environment. tables.py says how to read a table.
label: torchrun
marks: nproc[_-]per[_-]node=|nnodes=
launches: true
serves: trainer
synonyms: {num_nodes: nnodes, num_gpus: nproc_per_node, env.ngpu: env.nproc_per_node, nproc: nproc_per_node}
names_files: [config, config_file]
rows:
  - env.cuda_visible_devices=* env.cuda_visible_devices!=.*\$.* -> devices=* nodes=1
  - env.nproc_per_node=* env.nproc_per_node=\d+ -> gpus_per_node=* nodes=1
  - sbatch.gpus_per_node=* sbatch.gpus_per_node=\d+ -> gpus_per_node=* nodes=1
  - env.nnodes=* env.nnodes=\d+ -> nodes=* if gpus_per_node=yes
  - sbatch.nodes=* sbatch.nodes=\d+ -> nodes=*
  - nproc_per_node=* <-> gpus_per_node=*
  - nproc_per_node=yes nnodes=no -> nodes=1
  - nnodes=* <-> nodes=*
adds:
  - node_rank=$NODE_RANK master_addr=$MASTER_ADDR if nodes!=1|no
harmless: sbatch\.|config(_file)?=yes|standalone|local_rank|machine_rank|node_rank|role=|tee=|max_restarts|hostfile|module=
writes: nproc_per_node|nnodes|node_rank|master_addr
