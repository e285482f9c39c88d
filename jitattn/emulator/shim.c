/* The link routes two calls of the DSL's host code through these. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

__asm__(".section .rodata\n.balign 64\nemu_image: .incbin \"image.cubin\"\n"
        "emu_waits: .incbin \"waits.txt\"\n.byte 0\n.text");
extern const char __attribute__((visibility("hidden"))) emu_image[], emu_waits[];
int cudaLibraryLoadData(void **, const void *, void *, void *, unsigned, void *, void *, unsigned);
int cudaLibraryGetGlobal(void **, size_t *, void *, const char *), cudaMemcpy(void *, const void *, size_t, int);
int cudaMemset(void *, int, size_t);
int cudaDeviceSynchronize(void), cudaGetDevice(int *), __real_cudaLaunchKernelExC(void *, void *, void *);
enum { HOST_TO_DEVICE = 1, INVALID_VALUE = 1, DEVICES = 64 };

static void *library;
/* As `emu_state` in tcgen05.cu. */
typedef struct { unsigned mode, logs, dropped, abandoned; unsigned long long said[1024]; } State;
static unsigned settings[DEVICES][3]; /* the first three words, as each device has them */

static unsigned setting(const char *name, unsigned otherwise) {
    const char *text = getenv(name);
    if (!text || !*text) return otherwise;
    return strspn(text, "0123456789") == strlen(text) && strlen(text) < 9 ? atoi(text) : -1;
}

int __wrap__cudaLibraryLoadData(void **loaded) {
    int error = cudaLibraryLoadData(loaded, emu_image, 0, 0, 0, 0, 0, 0);
    library = *loaded;
    memset(settings, 0, sizeof settings);
    return error;
}

/* A change of settings synchronises, so a graph's capture must not be the first launch after one. */
int __wrap_cudaLaunchKernelExC(void *config, void *kernel, void *arguments) {
    State state = {setting("JITATTN_EMULATOR_MODE", 2), setting("JITATTN_EMULATOR_LOG", 0),
                   setting("JITATTN_EMULATOR_DROP", 0)};
    int device, error = cudaGetDevice(&device);
    void *address;
    size_t bytes;
    if (error || state.mode > 2 || state.logs > 1 || state.dropped == -1 || device >= DEVICES)
        return error ?: INVALID_VALUE;
    if (memcmp(&state, settings[device], sizeof *settings)) {
        error = cudaDeviceSynchronize() ?: cudaLibraryGetGlobal(&address, &bytes, library, "emu_slots")
            ?: cudaMemset(address, 0, bytes) ?: cudaLibraryGetGlobal(&address, 0, library, "emu_state")
            ?: cudaMemcpy(address, &state, sizeof state, HOST_TO_DEVICE) ?: cudaDeviceSynchronize();
        if (error) return error;
        if (state.logs) fputs(emu_waits, stdout);
        memcpy(settings[device], &state, sizeof *settings);
    }
    return __real_cudaLaunchKernelExC(config, kernel, arguments);
}
