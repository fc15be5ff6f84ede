import os

# Ranks are forked, and a fork after threaded work hangs.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
# Most tests start more ranks than a machine has GPUs.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
