# What links do where no sweep says. Bandwidths are bytes a second in one direction; times are seconds.
# The fitted curves are in presets/.

# x16, by generation. Nominal: stas00/ml-engineering (generation 3 unchecked).
pcie_nominal: {3: 15.75e9, 4: 31.5e9, 5: 63e9}
# A pinned copy. bandwidthTest and nvbandwidth: 12.2 (Anthony-Hoo), 12.4 (microsoft/superbenchmark);
# 26.2 (junstar92), 26.8 (luigifcruz/stelline); 55.3 (liguodongiot/llm-action).
pcie_copy: {3: 12.2e9, 4: 26.2e9, 5: 55.3e9}
# Staging pageable memory adds to the wire time. A desktop gives 40e9 (junstar92), and a DGX Station 54e9,
# or 14e9 while loader workers run (pytorch/kineto). Training has workers, so this lies below their middle.
staging_bandwidth: 25e9
# One copy with its events. p2pBandwidthLatencyTest: 10.7 to 14.8 us without peer access; 3 to 25 us.
copy_seconds: 8e-6
# A peer copy through host memory, over a pinned copy: 0.47, 0.72 and 0.83 on three hosts.
staged_peer_share: 0.72
# A peer copy over NVLink, over nominal: 269 of 300 (LLMServe/DistServe), 176 of 200 (liguodongiot/llm-action).
nvlink_copy_share: 0.89
# Hosts have lanes for this many GPUs; beyond it, two share each uplink. Unchecked; 2 to 8.
gpus_with_own_uplink: 4

# A ring's rate over a pinned copy's, for 2 GPUs and for more. Medians over the sweeps in presets/pcie.yaml.
pcie_ring_share: [0.72, 0.49]
# The same through host memory, at any count: 0.33, 0.35, 0.56 and 0.56 on the hosts in presets/pcie-nop2p.yaml.
staged_ring_share: 0.44
# The sweeps are of servers. A desktop's GPUs share this many lanes, by generation: mainstream boards split one
# x16 slot, and the PCIe 3 boards that were sold for several cards (X99, X299, X399) had two. Unchecked.
desktop_lanes: {3: 32, 4: 16, 5: 16}
# Up to this many consumer cards, or cards without P2P, are taken to sit in a desktop.
desktop_gpus: 2
# A broadcast or reduce between 2 GPUs loads one direction only: 11.1 of 12.2 (Anthony-Hoo).
# Without P2P it gets staged_peer_share instead, which is what the DataParallel runs on such hosts show.
# So do rings over bridged pairs with P2P: 23.8 of 26.2 and 48.8 of 55.3 (microsoft/vidur).
one_way_share: 0.91
# A ring's rate through NVSwitch for 2 and 3 GPUs, over that for more (abhivijay96/nccl-tests).
switch_ring_share: [0.89, 0.96]
# Allreduce inside the switch: algorithm bandwidth over a ring's bus bandwidth (xxrjun/nccl-tests-cluster).
in_switch_share: 0.75
# Links of a GPU that rings can use among the first 2, 3, ... 8 GPUs of a cube mesh, over all of its links.
# From the DGX-1's wiring, by NVLink generation.
cube_mesh_share:
  1: [0.25, 0.5, 0.75, 0.25, 0.5, 0.5, 1]
  2: [0.1667, 0.3333, 0.6667, 0.3333, 0.3333, 0.5, 1]
# The same for all-to-all, which has no ring to pick its links: the thinnest link or the narrowest cut decides.
cube_mesh_all_to_all_share:
  1: [0.25, 0.5, 0.75, 0.25, 0.3125, 0.375, 0.4375]
  2: [0.1667, 0.3333, 0.5, 0.3333, 0.4167, 0.4167, 0.4375]

# NCCL's low-latency ring (graph/tuning.cc). Only their ratios between GPU counts are used on one node.
base_seconds: 6.6e-6
nvlink_hop_seconds: 1.0e-6
pcie_hop_seconds: 1.5e-6

# A hop of the full-rate protocol inside a node, over a low-latency one: 3.4 us against about 1; 2 to 6.
full_rate_hops: 3.4
# The most nodes in any sweep behind the network presets.
measured_nodes: 32

# gloo: one hop between processes, and one rank's rate over sockets, sums included.
# Unchecked; 20 to 200 us, and 0.5e9 to 3e9.
gloo_hop_seconds: 60e-6
gloo_bandwidth: 1.3e9

# The rest says how GPUs are usually sold, from the makers' reference designs. All of it is unchecked.
# A rack's hosts hold this many GPUs each (NVL72's compute trays).
tray_gpus: 4
# The usual node, where it is not the largest NVLink domain that gpus.yaml gives. Workstations are not clustered.
node_gpus: {a100: 8, a100-80gb: 8, h200-nvl: 8, v100-dgxs: 8, v100-dgxs-32gb: 8}
# One adapter, by the GPU's name or else its generation. The last two are for cards without a fast link.
adapters: {pascal: ib-50g, volta: ib-50g, ampere: ib-200g, hopper: ib-400g, blackwell: ib-400g,
  cdna2: slingshot-100g, cdna3: roce-400g, cdna4: roce-400g, gh200: slingshot-200g, b300: ib-800g, gb300: ib-800g,
  pcie: eth-100g, consumer: eth-25g}
