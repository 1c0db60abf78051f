# The published nccl-tests sweeps that the presets are fitted to, and what each machine is taken to be.
# `python -m tools.presets FOLDER` reads them from FOLDER/nccl-tests/ and their origin from
# FOLDER/manifest.csv. The files are other people's and are not shipped. Most links are inferred from the GPU.
- {machine: rtx2080ti-autodl, files: "rtx2080ti-autodl_*", gpu: rtx-2080-ti, link: pcie3-nop2p}
- {machine: v100pcie-azure, files: "v100pcie-azure_*", gpu: v100-pcie, link: pcie3-nop2p}
- {machine: rtx4090-para-a, files: "rtx4090-para-a_*", gpu: rtx-4090, link: pcie4-nop2p}
- {machine: rtx4090-epyc7542, files: "rtx4090-epyc7542_*_nop2p.txt", gpu: rtx-4090, link: pcie4-nop2p}
- {machine: rtx4090-epyc7542, files: "rtx4090-epyc7542_*_p2p.txt", gpu: rtx-4090, link: pcie4}
- {machine: rtx4090-pptest, files: "rtx4090-pptest_*", gpu: rtx-4090, link: pcie4}
- {machine: a100pcie-8x, files: "a100pcie-8x_*", gpu: a100-pcie, link: pcie4}
- {machine: aic-l40s, files: table_aic_l40s.csv, gpu: l40s, link: pcie4}
- {machine: aic-rtx-pro-6000, files: table_aic_rtx_pro_6000_server.csv, gpu: rtx-pro-6000-server, link: pcie5}
- {machine: v100-cubemesh, files: "v100-cubemesh_*", gpu: v100, link: nvlink}
- {machine: a100-cw, files: "a100-cw_*", gpu: a100-80gb, link: nvswitch}
- {machine: aic-a100, files: table_aic_a100_sxm.csv, gpu: a100-80gb, link: nvswitch}
- {machine: a100-4x-direct, files: "a100-4x-direct_*", gpu: a100, link: nvlink, mesh: 4}
- {machine: h100-cluster01, files: "h100-cluster01_*", gpu: h100, link: nvswitch, network: ib-8x400g}
- {machine: aic-h100, files: table_aic_h100_sxm.csv, gpu: h100, link: nvswitch}
- {machine: aic-h200, files: table_aic_h200_sxm.csv, gpu: h200, link: nvswitch}
- {machine: gh200-alps, files: "gh200-alps_*", gpu: gh200, link: nvlink, network: slingshot-4x200g}
- {machine: aic-b200, files: table_aic_b200_sxm.csv, gpu: b200, link: nvswitch}
- {machine: mi300x-aac8, files: "mi300x-aac8_*", gpu: mi300x, link: xgmi}
- {machine: a100-dgx-hdr, files: "a100-dgx-hdr_*", gpu: a100, link: nvswitch, network: ib-8x200g}
- {machine: a100-p4d, files: "a100-p4d_*", gpu: a100, link: nvswitch, network: efa-4x100g}
- {machine: v100-dgx1-roce, files: "v100-dgx1-roce_*", gpu: v100-32gb, link: nvlink, network: roce-2x100g}
- {machine: mi300x-aac10, files: "mi300x-aac10_*", gpu: mi300x, link: xgmi, network: roce-8x400g}
- {machine: h200-gke, files: "h200-gke_*", gpu: h200, link: nvswitch, network: roce-400g}
- {machine: b200-gke, files: "b200-gke_*", gpu: b200, link: nvswitch, network: roce-8x400g}
- {machine: v100-p3dn, files: "v100-p3dn_*", gpu: v100-32gb, link: nvlink, network: eth-100g}
