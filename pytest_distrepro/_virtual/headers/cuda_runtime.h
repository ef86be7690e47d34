// Takes the place of CUDA's, which needs nvcc's files. torch's and NCCL's headers use only this
// part.
#pragma once

#include <cuda_runtime_api.h>
