// The stand-in libamdhip64.so: HIP's C functions, each of which hands its arguments to the model in Python.
using Word = unsigned long long;
using Model = Word (*)(const char* name, const Word* arguments, int count);

static Model model;

template <class... Arguments>
static Word forward(const char* name, Arguments... arguments) {
  const Word words[] = {Word(arguments)..., 0};
  return model(name, words, sizeof...(Arguments));
}

#define EXPORT(name, parameters, ...) \
  int name parameters { return int(forward(#name, __VA_ARGS__)); }

extern "C" {
void standin_attach(Model callback) { model = callback; }

int hipGetLastError() { return int(forward("hipGetLastError")); }
int hipDeviceSynchronize() { return int(forward("hipDeviceSynchronize")); }
const char* hipGetErrorString(int status) { return (const char*)forward("hipGetErrorString", status); }
EXPORT(hipRuntimeGetVersion, (int* version), version)
EXPORT(hipGetDeviceCount, (int* count), count)
EXPORT(hipGetDevicePropertiesR0600, (void* properties, int device), properties, device)
EXPORT(hipGetDevice, (int* device), device)
EXPORT(hipSetDevice, (int device), device)
EXPORT(hipMalloc, (void** address, Word size), address, size)
EXPORT(hipFree, (void* address), address)
EXPORT(hipMemcpyAsync, (void* to, void* from, Word size, int kind, void* stream), to, from, size, kind,
       stream)
EXPORT(hipStreamSynchronize, (void* stream), stream)
EXPORT(hipStreamGetCaptureInfo, (void* stream, int* status, Word* id), stream, status, id)
EXPORT(hipThreadExchangeStreamCaptureMode, (int* mode), mode)
EXPORT(hipStreamWaitEvent, (void* stream, void* event, unsigned flags), stream, event, flags)
EXPORT(hipEventCreateWithFlags, (void** event, unsigned flags), event, flags)
EXPORT(hipEventQuery, (void* event), event)
EXPORT(hipEventDestroy, (void* event), event)
EXPORT(hipEventRecord, (void* event, void* stream), event, stream)
EXPORT(hipEventSynchronize, (void* event), event)
EXPORT(hipEventElapsedTime, (float* ms, void* start, void* end), ms, start, end)
EXPORT(hipModuleLoadData, (void** module, const void* image), module, image)
EXPORT(hipModuleGetFunction, (void** function, void* module, const char* name), function, module, name)
EXPORT(hipModuleLaunchKernel,
       (void* function, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
        unsigned block_z, unsigned shared, void* stream, void** params, void** extra),
       function, x, y, z, block_x, block_y, block_z, shared, stream, params, extra)
}
