# Interval widths, and the priors of a baseline. Written by hand.
host:
  value: 0.33
  unit: log spread
  meaning: host speed between machines
  source: set from the residuals of the runs in calibration/runs
device:
  value: 0.16
  unit: log spread
  meaning: the roofline's error, on a GPU whose convolutions and norms were not measured
  source: set from the residuals of the runs in calibration/runs
family_device:
  value: 0.45
  unit: log spread
  meaning: the same for a generic family, or on a CPU
  source: a judgement; no published run tests it
calibrated_host:
  value: 0.2
  unit: log spread
  meaning: host time, given a calibration
  source: a judgement; no published run tests it
measured_host:
  value: 0.08
  unit: log spread
  meaning: host time, given a recorded trace
  source: a judgement; no published run tests it
measured_device:
  value: 0.02
  unit: log spread
  meaning: device time, given a recorded trace
  source: a judgement; no published run tests it
batch_doubling:
  value: 0.05
  unit: log spread
  meaning: device time, per doubling of batch or input size away from a measurement
  source: set from the residuals of the runs in calibration/runs
python:
  value: 0.15
  unit: log spread
  meaning: the Python and thread costs of DataParallel and FSDP
  source: set from the residuals of the runs in calibration/runs
calibrated_python:
  value: 0.1
  unit: log spread
  meaning: the same, given a calibration
  source: a judgement; no published run tests it
replan:
  value: 0.4
  unit: log spread
  meaning: DataParallel's new convolution plans, unless a calibration measured them
  source: a judgement; it was 0.4 to 3.4 ms on the machines measured
nvlink:
  value: 0.3
  unit: log spread
  meaning: a preset of NVLink or xGMI
  source: set from the residuals of the runs in calibration/runs
pcie:
  value: 0.5
  unit: log spread
  meaning: a preset of PCIe with P2P
  source: set from the residuals of the runs in calibration/runs
host_memory:
  value: 0.5
  unit: log spread
  meaning: a preset without P2P
  source: set from the residuals of the runs in calibration/runs
rdma:
  value: 0.45
  unit: log spread
  meaning: a preset of an RDMA network
  source: set from the residuals of the runs in calibration/runs
tcp:
  value: 0.6
  unit: log spread
  meaning: a preset of plain TCP
  source: a judgement; no published run tests it
measured_link:
  value: 0.1
  unit: log spread
  meaning: a link that was measured or given
  source: a judgement; no published run tests it
fitted_link:
  value: 0.15
  unit: log spread
  meaning: a link that was fitted to past runs
  source: set from the residuals of the runs in calibration/runs
link_doubling:
  value: 0.1
  unit: log spread
  meaning: added per doubling of GPUs or nodes beyond any measurement
  source: a judgement; no published run tests it
jitter:
  value: 0.012
  unit: log spread
  meaning: how much GPUs differ from one another
  source: set from the residuals of the runs in calibration/runs
loader:
  value: 0.05
  unit: log spread
  meaning: the loader's time per sample
  source: a judgement; no published run tests it
floor:
  value: 0.009
  unit: log spread
  meaning: two runs of one benchmark on one machine
  source: set from the residuals of the runs in calibration/runs
multiplier:
  value: 2
  unit: factor
  meaning: from one standard deviation to the 90% interval
  source: a judgement; `make fit` sizes it on machines left out of the fit
what_if:
  value: 0.05
  unit: log spread
  meaning: added to device time under a method or schedule
  source: a judgement; no published run tests it
derived_link:
  value: 0.2
  unit: log spread
  meaning: a collective or GPU count that is derived from another that was measured
  source: a judgement; no published run tests it
latency:
  value: 0.45
  unit: log spread
  meaning: a link's latency in training, before `calibrate --runs`; the prior has heavy tails
  source: set from the residuals of the runs in calibration/runs; a wider one lets latency pass for low bandwidth
crowding:
  value: 0.15
  unit: log spread
  meaning: how a link's bandwidth changes per doubling of GPUs or nodes, against its preset, before `calibrate --runs`
  source: set from the residuals of the runs in calibration/runs
slowdown:
  value: 0.25
  unit: spread of a share
  meaning: the slowdown beside a collective, before `calibrate --runs`
  source: set from the residuals of the runs in calibration/runs
fitted_overhead:
  value: 0.035
  unit: log spread
  meaning: the part of a step that is not compute, after `calibrate --runs`
  source: set from the residuals of the runs in calibration/runs
fitted_compute:
  value: 0.08
  unit: log spread
  meaning: a step that has no baseline, after `calibrate --runs`
  source: a judgement
overlap:
  value: 0.8
  unit: log spread
  meaning: the odds of the slowdown beside a collective; half of it, given a calibration
  source: set from the residuals of the runs in calibration/runs
consumer_jitter:
  value: 0.035
  unit: log spread
  meaning: the same for consumer cards
  source: set from the residuals of the runs in calibration/runs
current_host:
  value: 0.2
  unit: log spread
  meaning: host speed between machines with a Hopper or a later GPU
  source: the hosts of calibration/gpu/steps.csv
measured_kernels:
  value: 0.06
  unit: log spread
  meaning: the roofline's error on Hopper, or on a card whose kernels `calibrate` has timed
  source: calibration/gpu/steps.csv, each model family left out; a judgement for a calibrated card
measured_matmuls:
  value: 0.03
  unit: log spread
  meaning: the same for a transformer
  source: calibration/gpu/steps.csv, each model family left out
common_matmuls:
  value: 0.05
  unit: log spread
  meaning: the same for a transformer on a V100, an A100 and their kin
  source: published language-model runs, each cluster left out
rare_matmuls:
  value: 0.11
  unit: log spread
  meaning: the same on any other GPU
  source: published language-model runs, each cluster left out
framework:
  value: 0.06
  unit: log spread
  meaning: added for a language model, since one framework's name stands for many programs
  source: published language-model runs, each cluster left out
rocm_experts:
  value: 0.15
  unit: log spread
  meaning: added for a mixture of experts on AMD's GPUs, whose grouped matmuls and dispatch were never timed
  source: published runs of one cluster
experts:
  value: 0.1
  unit: log spread
  meaning: added to that for a mixture of experts
  source: published language-model runs, each cluster left out
trainer:
  value: 0.06
  unit: log spread
  meaning: added under transformers, for what no field states, such as the adapters' dropout and types
  source: published language-model runs, each cluster left out
fitted_framework:
  value: 0.025
  unit: log spread
  meaning: the roofline's error and the framework's together, after `calibrate --runs`
  source: a judgement
