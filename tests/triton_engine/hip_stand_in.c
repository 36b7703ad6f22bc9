// The part of the HIP runtime that a launch uses, with the real header's signatures. It records its calls.

#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <string.h>

int current;
long launched[6];  // device, blocks, threads, shared bytes, stream, first argument

hipError_t hipGetDeviceCount(int* count) { return *count = 2, hipSuccess; }
hipError_t hipGetDevice(int* ordinal) { return *ordinal = current, hipSuccess; }
hipError_t hipSetDevice(int ordinal) { return current = ordinal, hipSuccess; }
hipError_t hipGetLastError(void) { return hipSuccess; }
const char* hipGetErrorString(hipError_t error) { return "no room"; }
hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) { return hipSuccess; }
hipError_t hipMalloc(void** address, size_t size) { return hipErrorOutOfMemory; }

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int ordinal) {
  memset(properties, 0x55, sizeof *properties);
  strcpy(properties->name, "MI300X");
  strcpy(properties->gcnArchName, "gfx942:sramecc+:xnack-");
  properties->sharedMemPerBlock = 65536;
  properties->multiProcessorCount = 304;
  properties->memoryClockRate = 1300000;
  properties->memoryBusWidth = 8192;
  return hipSuccess;
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  return memcmp(image, "\177ELF", 4) ? hipErrorInvalidImage : hipSuccess;
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  return *function = (hipFunction_t)(1L << 40), hipSuccess;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z, unsigned threads,
                                 unsigned threads_y, unsigned threads_z, unsigned shared, hipStream_t stream,
                                 void** arguments, void** extra) {
  long seen[] = {current, x * y * z, threads * threads_y * threads_z, shared, (long)stream, *(int*)arguments[0]};
  memcpy(launched, seen, sizeof seen);
  return (long)function == 1L << 40 && !extra ? hipSuccess : hipErrorInvalidValue;
}
