// NCCL's own header. It includes three of CUDA's that it does not use, and that need nvcc's files.
#pragma once

#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>
