"""Proofs and adversarial examples at one eps, with numpy and the served model. See verifier.py.

A row is *confirmed* if an example within eps changes the decision of the model itself, in ONNX
Runtime. It is *proven* if a sound bound shows that there is no such example. Otherwise it is
*undecided*: the budget ran out, the bound was too loose, or the model cannot be bounded.

A proof is about the model as it is served, rounding included. It assumes this of the arithmetic:

- The runtime works in IEEE float32 or better, rounds to nearest, and may sum in any order and fold
  constants. Each sum is allowed the worst-case error of that.
- A final sigmoid or softmax errs by a few units in the last place.

TF32, BF16, float16, quantised kernels and Winograd or FFT convolutions break the first assumption.
ONNX Runtime uses none of them for a float32 model on a CPU. Our own bounds are worked out in
float64 without directed rounding, and the allowance has room to spare for that.
"""
