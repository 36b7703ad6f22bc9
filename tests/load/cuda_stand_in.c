// Enough of NVIDIA's driver to launch on, read through the driver's own header.
#include <cuda.h>
#include <string.h>

long seen[12], failures, launches, pushes;
long contexts[8], depth;  // a stack, whose bottom is the caller's current context
char arguments[384];

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void** extra) {
  launches++;
  if (contexts[depth] != 100) return CUDA_ERROR_INVALID_HANDLE;  // the function was loaded in that one
  if (failures) return failures--, CUDA_ERROR_INVALID_CONTEXT;
  long read[12] = {config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
                   config->sharedMemBytes, (long)config->hStream, (long)function, depth};
  for (unsigned i = 0; i < config->numAttrs; i++) {
    const CUlaunchAttribute* attribute = &config->attrs[i];
    if (attribute->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      read[8] = attribute->value.programmaticStreamSerializationAllowed;
    if (attribute->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) read[9] = attribute->value.clusterDim.x;
  }
  memcpy(seen, read, sizeof read);
  memcpy(arguments, parameters[0], sizeof arguments);
  return extra ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

// Marks every tensor as large, as faulty drivers can.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                CUtensorMapFloatOOBfill fill) {
  *map = (CUtensorMap){{(cuuint64_t)address, 1 << 21, sizes[1], strides[0], box[1]}};
  const int is_expected = type == CU_TENSOR_MAP_DATA_TYPE_UINT16 && swizzle == CU_TENSOR_MAP_SWIZZLE_128B &&
                          promotion == CU_TENSOR_MAP_L2_PROMOTION_L2_256B && rank == 2;
  return is_expected ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuCtxGetCurrent(CUcontext* context) { return *context = (CUcontext)contexts[depth], CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return pushes++, contexts[++depth] = (long)context, CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext* context) { return *context = (CUcontext)contexts[depth--], CUDA_SUCCESS; }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) { return CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult status, const char** text) { return *text = "no context", CUDA_SUCCESS; }
CUresult cuEventQuery(CUevent event) { return CUDA_ERROR_LAUNCH_FAILED; }
