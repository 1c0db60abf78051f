# Written by `make fit`. A remark marks each constant that deserves less trust.
yearly_slowdown: 0.0603
module_call_launches: 0.625
convolution_launches: 14.2
normalization_launches: 2.26
backward_factor: 1.09
optimizer_launches: 0.992
