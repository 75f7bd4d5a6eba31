# What `trainer generate` and `trainer merge` take without a config. Give model.weights.
output: runs/generate
task: sft
model: {name: causal_lm}
