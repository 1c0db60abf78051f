# Written by `make fit`.
yearly_slowdown: 0.157
module_call_launches: 0.649
binding_launches: 0.3
view_launches: 0.328
convolution_launches: 11.1
normalization_launches: 3.07
matmul_launches: 2.5
backward_factor: 0.8
optimizer_launches: 0.345
