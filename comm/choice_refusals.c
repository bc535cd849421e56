// Machines on which no rank can run. One CUDA error can have several causes, so other facts tell them apart.
#include "base/numbers.h"
#include "comm/choice_survey.h"

#define REFUSE(survey, ...) (add_finding(survey, ALL_PATHS, __VA_ARGS__), true)

static const char RESET_FIX[] =
    "Look for Xid errors in `dmesg`, then reset the GPUs (`nvidia-smi -r`) or reboot.";

static const struct {
    int code;
    const char *meaning, *fix;
} CUDA_ERRORS[] = {
    {CUDA_NOT_INITIALIZED, "initialization error",
     "On a machine with NVSwitches, start the fabric manager. With the open kernel modules 570 to 580, set "
     "`options nvidia_uvm uvm_disable_hmm=1` in /etc/modprobe.d and reboot."},
    {CUDA_STUB_LIBRARY, "libcuda is the toolkit's stub", "Take the stubs folder out of LD_LIBRARY_PATH."},
    {35, "the driver is too old", "Install a newer NVIDIA driver."},
    {46, "the GPUs are busy or unavailable",
     "End the process that holds them, or allow sharing with `nvidia-smi -c DEFAULT`."},
    {101, "invalid device", "List each GPU once in CUDA_VISIBLE_DEVICES, as `nvidia-smi -L` names it."},
    {102, "the vGPU has no licence", "Check the licence with `nvidia-smi -q`, and restart nvidia-gridd."},
    {220, "NVLink fault", RESET_FIX},
    {304, "a system call failed", "Check that this user or container may open /dev/nvidia*."},
    {999, "unknown error", "Reload the nvidia_uvm module and check that /dev/nvidia-uvm exists, or reboot."},
};

static const char *or_unknown(const char *text) {
    return *text ? text : "unknown";
}

static bool probe_failed(Survey *survey) {
    const TrialFacts *probe = &survey->facts->cuda_probe;
    if (!trial_has_failed(probe)) return false;
    const char *fix = RESET_FIX;
    if (probe->result == TRIAL_SETUP_FAILED)
        fix = "Mount /proc, and check the limits on processes and files.";
    if (probe->result == TRIAL_HUNG) {
        fix = str_format(survey->arena,
                         "%s If the driver is only slow, start nvidia-persistenced or raise "
                         "LOCKSTEP_PROBE_SECONDS.",
                         fix);
    }
    return REFUSE(survey, fix, "The CUDA driver gave no answer: %s.", what_went_wrong(probe));
}

static bool has_no_gpu(Survey *survey) {
    const MachineFacts *facts = survey->facts;
    const char *visible = facts_variable(facts, "CUDA_VISIBLE_DEVICES");
    if (visible && (*visible == '\0' || *visible == '-')) {
        survey->choice->no_gpu = true;
        return REFUSE(survey,
                      "`lockstep serve` runs on the CPU here. To use a GPU, unset CUDA_VISIBLE_DEVICES.",
                      "CUDA_VISIBLE_DEVICES='%s' hides every GPU.", visible);
    }
    if (facts->gpu_count || facts->nvidia_pci_gpus > 0) return false;
    if (facts->amd_gpus > 0) {
        return REFUSE(survey,
                      "lockstep needs NVIDIA GPUs and CUDA: use a server built for ROCm, or --device cpu.",
                      "This machine has AMD GPUs and no NVIDIA GPU.");
    }
    int error = facts->cuda_error;
    if (*facts->kernel_driver_version ||
        (error > 0 && error != CUDA_NO_DEVICE && error != CUDA_STUB_LIBRARY)) {
        return false;
    }
    survey->choice->no_gpu = true;
    return REFUSE(survey,
                  "`lockstep serve` runs on the CPU here. If there should be a GPU, check that it is "
                  "attached to this virtual machine or container.",
                  "This machine has no NVIDIA GPU.");
}

static bool lacks_driver(Survey *survey) {
    const MachineFacts *facts = survey->facts;
    if (facts->libcuda_found != NO) return false;
    if (!*facts->kernel_driver_version) {
        return REFUSE(survey, "Install the NVIDIA driver and reboot, or serve with --device cpu.",
                      "There is an NVIDIA GPU, but no driver: libcuda.so.1 cannot be loaded.");
    }
    return REFUSE(survey, "Start the container with `--gpus all`, or install the driver's libraries.",
                  "The kernel driver %s is loaded, but libcuda.so.1 cannot be.",
                  facts->kernel_driver_version);
}

static bool awaits_attestation(Survey *survey) {
    const MachineFacts *facts = survey->facts;
    Answer ready = facts->confidential_computing_ready;
    bool suspect =
        ready == UNKNOWN && facts->cuda_error == CUDA_SYSTEM_NOT_READY && !facts_fabric_is_down(facts);
    if (facts->confidential_computing != YES || (ready != NO && !suspect)) return false;
    return REFUSE(survey, "Finish attestation, then run `nvidia-smi conf-compute -srs 1` as root.",
                  "The GPUs are in confidential-computing mode and have not been marked ready for work.");
}

static bool awaits_fabric(Survey *survey) {
    const MachineFacts *facts = survey->facts;
    int error = facts->cuda_error;
    bool blamed = facts_fabric_is_down(facts) && (error == UNKNOWN || error == CUDA_NOT_INITIALIZED);
    if (error != CUDA_SYSTEM_NOT_READY && !blamed) return false;
    const char *driver = *facts->kernel_driver_version ? facts->kernel_driver_version : "see nvidia-smi";
    const char *fix = str_format(
        survey->arena,
        "Install the fabric manager of the driver's exact version (%s) and run `systemctl start "
        "nvidia-fabricmanager`; from B200 on it also needs the NVLink subnet manager (nvlsm) and `modprobe "
        "ib_umad`. Where that cannot be done, set `options nvidia NVreg_NvLinkDisable=1` in /etc/modprobe.d "
        "and reboot, at the cost of NVLink.",
        driver);
    const char *code = error > 0 ? str_format(survey->arena, " (error %d)", error) : "";
    return REFUSE(survey, fix, "The NVSwitch fabric is not up, so CUDA cannot start on any GPU%s.", code);
}

static bool mixes_drivers(Survey *survey) {
    enum { DRIVER_MISMATCH = 803, COMPATIBILITY_UNSUPPORTED = 804 };
    const MachineFacts *facts = survey->facts;
    if (facts->cuda_error != DRIVER_MISMATCH && facts->cuda_error != COMPATIBILITY_UNSUPPORTED) return false;
    return REFUSE(
        survey,
        "Put the folder of the host driver's libraries first in LD_LIBRARY_PATH, or remove the "
        "CUDA compat folder. If the driver was just upgraded, reboot.",
        "The libcuda that was loaded (path %s, version %s) does not match the kernel driver (version %s): "
        "CUDA error %d.",
        or_unknown(facts->libcuda_path), or_unknown(facts->libcuda_version),
        or_unknown(facts->kernel_driver_version), facts->cuda_error);
}

static bool shows_no_device(Survey *survey) {
    const MachineFacts *facts = survey->facts;
    if (facts->cuda_error != CUDA_NO_DEVICE && (facts->cuda_error > 0 || facts->gpu_count)) return false;
    const char *visible = facts_variable(facts, "CUDA_VISIBLE_DEVICES");
    if (visible) {
        return REFUSE(survey, "Unset it, or name GPUs as `nvidia-smi -L` does.",
                      "CUDA finds no GPU under CUDA_VISIBLE_DEVICES='%s'.", visible);
    }
    if (facts->gpus[0].mig == YES) {
        return REFUSE(survey,
                      "Create an instance with `nvidia-smi mig -cgi PROFILE -C`, or run `nvidia-smi -mig 0`.",
                      "MIG is on, and CUDA finds no instance.");
    }
    return REFUSE(survey, "Check that `nvidia-smi` works here, and start a container with `--gpus all`.",
                  "CUDA finds no GPU, although the machine has NVIDIA hardware or its driver.");
}

static bool cuda_failed(Survey *survey) {
    int error = survey->facts->cuda_error;
    if (error <= 0) return false;
    for (size_t i = 0; i < COUNT_OF(CUDA_ERRORS); i++) {
        if (CUDA_ERRORS[i].code != error) continue;
        return REFUSE(survey, CUDA_ERRORS[i].fix, "CUDA does not start: error %d, %s.", error,
                      CUDA_ERRORS[i].meaning);
    }
    return REFUSE(survey, RESET_FIX, "CUDA does not start: error %d.", error);
}

// Within one major version of CUDA, an older driver runs a newer build.
static bool driver_is_too_old(Survey *survey) {
    const MachineFacts *facts = survey->facts;
    int driver = version_number(facts->driver_cuda_version) / 1000;
    int build = version_number(facts->build_cuda_version) / 1000;
    if (!driver || driver >= build) return false;
    return REFUSE(
        survey, "Upgrade the driver (CUDA 12 needs 525, CUDA 13 needs 580), or build with an older toolkit.",
        "This build uses CUDA %s, but the driver runs nothing newer than CUDA %s.", facts->build_cuda_version,
        facts->driver_cuda_version);
}

static bool rank_lacks_gpu(Survey *survey, int rank) {
    const MachineFacts *facts = survey->facts;
    int index = facts_gpu_of_rank(facts, rank), count = facts->gpu_count;
    if (index >= count && facts->device_count) {
        return REFUSE(survey, "Change --devices or CUDA_VISIBLE_DEVICES.",
                      "--devices names GPU %d, but the last visible GPU is %d.", index, count - 1);
    }
    if (index >= count) {
        return REFUSE(survey,
                      "Lower -tp, -pp or -dp, or make more GPUs visible (CUDA_VISIBLE_DEVICES, or the "
                      "container's --gpus).",
                      "%d ranks need as many GPUs, but only %d can be seen.", facts->ranks, count);
    }
    const char *capability = facts->gpus[index].compute_capability;
    if (!version_number(capability) || version_number(capability) >= version_number("8.0")) return false;
    return REFUSE(survey, "Choose a newer GPU with CUDA_VISIBLE_DEVICES, or serve with --device cpu.",
                  "GPU %d has compute capability %s, and lockstep needs 8.0 or more.", index, capability);
}

// The self-test of `single` is that workers open their GPUs, which every path needs.
static bool gpu_does_not_open(Survey *survey) {
    const TrialFacts *test = &survey->facts->self_tests[PATH_SINGLE];
    if (!trial_has_failed(test)) return false;
    return REFUSE(
        survey, "Check with `nvidia-smi` that the GPUs have free memory, and look for Xid errors in `dmesg`.",
        "A worker cannot open its GPU: %s.", what_went_wrong(test));
}

void find_refusal(Survey *survey) {
    static bool (*const CAUSES[])(Survey *) = {
        probe_failed,  has_no_gpu,      lacks_driver, awaits_attestation, awaits_fabric,
        mixes_drivers, shows_no_device, cuda_failed,  driver_is_too_old,  gpu_does_not_open};
    for (size_t i = 0; i < COUNT_OF(CAUSES); i++) {
        if (CAUSES[i](survey)) return;
    }
    for (int rank = 0; rank < survey->facts->ranks; rank++) {
        if (rank_lacks_gpu(survey, rank)) return;
    }
}
