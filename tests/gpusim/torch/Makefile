# What gpusim needs for one installation of PyTorch. scripts/torch-on-gpusim runs this from the
# project's root, and gives PYTHON, TORCH (the package), CUDA (the toolkit), GPUSIM and OUT.
here := tests/gpusim/torch
stand_ins := $(addprefix $(GPUSIM)/,libcudart.so libnccl.so libcublas.so libcublasLt.so torch/libcuda.so)

all: $(OUT)/libstubs.so $(OUT)/liboperators.so

$(OUT)/libstubs.so: $(here)/write_stubs.py $(stand_ins) $(TORCH)/version.py
	$(PYTHON) $< $(TORCH)/lib $(stand_ins) >$(OUT)/stubs.c
	$(CC) -shared -fPIC $(OUT)/stubs.c -Wl,--no-as-needed $(stand_ins) \
	    -Wl,-rpath,$(GPUSIM):$(GPUSIM)/torch -o $@

$(OUT)/liboperators.so: $(here)/operators.cpp tests/gpusim/cudart/operator.h $(TORCH)/version.py
	$(CXX) -std=c++20 -Wall -Wextra -shared -fPIC -Itests/gpusim -isystem $(TORCH)/include \
	    -isystem $(CUDA)/include $< -L$(TORCH)/lib -ltorch_cpu -lc10 -lc10_cuda -o $@
