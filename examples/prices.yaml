# AN EXAMPLE. These prices are made up: copy this file, and put in the machines and prices that you can get.
# docs/reference/formats.md describes the keys.
version: 1
currency: USD
note: These are example prices, not quotes. Replace them with your own.
machines:
  - {name: l4, gpu: l4, gpus: 4, link: pcie, price_per_gpu_hour: 0.70}
  - {name: rtx-4090, gpu: rtx-4090, gpus: 4, link: pcie, price_per_gpu_hour: 0.60}
  - name: own-4090
    gpu: rtx-4090
    gpus: 2
    link: pcie
    purchase_price: 7000  # for one node, spread over the hours that it will work
    lifetime_years: 3
    utilization: 25%
    price_per_hour: 0.30  # what it costs to run
  - {name: a100-pcie, gpu: a100-pcie, gpus: 4, link: pcie, price_per_gpu_hour: 1.30}
  - name: a100-nvlink
    gpu: a100-80gb
    gpus: 8
    link: nvlink
    price_per_gpu_hour: 1.80
    max_nodes: 2
    network: eth-100g
  - name: h100-cluster
    gpu: h100
    gpus: 8
    link: nvlink
    price_per_hour: 28  # only whole nodes are rented
    max_nodes: 4
    network: ib-8x400g
