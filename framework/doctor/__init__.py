"""`espalier doctor`: runs each kernel, precision, objective and strategy on this machine, against the CPU in fp32."""
