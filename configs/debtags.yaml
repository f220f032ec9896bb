# Debian package descriptions to their tags, from hashed words and word pairs.
# It downloads nothing. docs/text.md describes the data.
#   paramreg train debtags data.train=train.jsonl.gz data.test=test.jsonl.gz
seed: 0

task:
  type: multilabel
  width: 256
  lead: 2 # a description starts with its summary
  levels: 2
  beam: 12

# For the heads. Siblings start out equal, and a lower rate is slow to part them.
optimizer: {type: adam, lr: {type: linear, start: 6e-3, end: 0}}

policies:
  - name: encoder.*
    # With so large an eps, a rare word moves as under SGD and cannot memorise its few texts.
    optimizer: {type: row_wise_adagrad, lr: {type: linear, start: 0.6, end: 0}, eps: 0.2}

train: {batch_size: 64, eval_batch_size: 512, keep_checkpoints: 1}

stages:
  - {name: clusters, steps: 50, task: {level: 1}}
  - {name: labels, epochs: 4, task: {level: 2}}
