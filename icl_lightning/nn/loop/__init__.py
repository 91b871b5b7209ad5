"""The loop: embed, prelude, many passes through one backbone, coda, read out.

model            puts the parts together, and has the losses
injections       what one loop does with the state and the input
schedules        how many loops training runs
unroll           runs those, and returns their trace
carry            hands the state from one training step to the next
halting          how many loops a prediction runs; `learned_halting` has the rules that are trained
predicting       runs those
trajectory       what a trained rule sees of a trace
"""
