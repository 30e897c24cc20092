/* These are the driver's calls for virtual memory, done on the host's. They are compiled against the real cuda.h, so
 * a wrong layout, constant or order of arguments in the caller fails here. A handle is a descriptor of a memfd. */
#define _GNU_SOURCE
#include <cuda.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define GRANULE (2u << 20)
#define DEVICE 3
#define REQUIRE(condition) if (!(condition)) return CUDA_ERROR_INVALID_VALUE

int handles, mappings, reservations; /* those that are outstanding */
static const size_t capacity = (size_t)1 << 40;

static int is_device(CUmemLocation location) {
    return location.type == CU_MEM_LOCATION_TYPE_DEVICE && location.id == DEVICE;
}

static int is_shareable(const CUmemAllocationProp *prop) {
    return prop->type == CU_MEM_ALLOCATION_TYPE_PINNED && is_device(prop->location) && !prop->win32HandleMetaData &&
           prop->requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && !prop->allocFlags.usage &&
           !prop->allocFlags.compressionType;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
    *name = error == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_INVALID_VALUE";
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(
    size_t *granularity, const CUmemAllocationProp *prop, CUmemAllocationGranularity_flags option) {
    REQUIRE(is_shareable(prop) && option == CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
    *granularity = GRANULE;
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(
    CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *prop, unsigned long long flags) {
    REQUIRE(is_shareable(prop) && size % GRANULE == 0 && !flags);
    if (size > capacity) return CUDA_ERROR_OUT_OF_MEMORY;
    *handle = memfd_create("device", 0);
    REQUIRE(ftruncate(*handle, size) == 0);
    handles++;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    REQUIRE(close(handle) == 0);
    handles--;
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(
    void *shareable, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type, unsigned long long flags) {
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && !flags && (*(int *)shareable = dup(handle)) >= 0);
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(
    CUmemGenericAllocationHandle *handle, void *shareable, CUmemAllocationHandleType type) {
    int descriptor = dup((intptr_t)shareable); /* The descriptor comes by value, and not through a pointer. */
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && descriptor >= 0);
    *handle = descriptor;
    handles++;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(
    CUdeviceptr *pointer, size_t size, size_t alignment, CUdeviceptr wanted, unsigned long long flags) {
    REQUIRE(size % GRANULE == 0 && !alignment && !wanted && !flags);
    void *start = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    REQUIRE(start != MAP_FAILED);
    *pointer = (CUdeviceptr)start;
    reservations++;
    return CUDA_SUCCESS;
}

CUresult cuMemMap(
    CUdeviceptr pointer, size_t size, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags) {
    struct stat file;
    REQUIRE(!offset && !flags && fstat(handle, &file) == 0 && (size_t)file.st_size == size);
    REQUIRE(mmap((void *)pointer, size, PROT_NONE, MAP_SHARED | MAP_FIXED, handle, 0) != MAP_FAILED);
    mappings++;
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr pointer, size_t size, const CUmemAccessDesc *access, size_t count) {
    REQUIRE(count == 1 && is_device(access->location) && access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    REQUIRE(mprotect((void *)pointer, size, PROT_READ | PROT_WRITE) == 0);
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr pointer, size_t size) {
    REQUIRE(mprotect((void *)pointer, size, PROT_NONE) == 0);
    mappings--;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr pointer, size_t size) {
    REQUIRE(munmap((void *)pointer, size) == 0);
    reservations--;
    return CUDA_SUCCESS;
}
