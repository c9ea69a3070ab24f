"""The probe's GPU kernel in PTX, and the same calculation in Python to check its result."""

ENTRY = b"scramble"
BLOCKS, THREADS = 128, 32  # the blocks are many and small, so that they spread over many multiprocessors
WORDS = BLOCKS * THREADS

# Each row is (lowest compute capability, PTX version, target). The driver can compile PTX for any later GPU too.
TARGETS = ((75, "6.3", "sm_75"), (50, "6.0", "sm_50"), (0, "6.0", "sm_30"))

_MULTIPLIER = 2654435761
_BODY = f"""
.address_size 64

.visible .entry scramble(.param .u64 words, .param .u32 seed)
{{
    .reg .b32 %r<8>;
    .reg .b64 %rd<4>;

    ld.param.u64 %rd0, [words];
    ld.param.u32 %r0, [seed];
    mov.u32 %r1, %ctaid.x;
    mov.u32 %r2, %ntid.x;
    mov.u32 %r3, %tid.x;
    mad.lo.u32 %r4, %r1, %r2, %r3;
    cvta.to.global.u64 %rd1, %rd0;
    mul.wide.u32 %rd2, %r4, 4;
    add.u64 %rd3, %rd1, %rd2;
    ld.global.u32 %r5, [%rd3];
    mad.lo.u32 %r6, %r5, {_MULTIPLIER}, %r0;
    xor.b32 %r7, %r6, %r4;
    st.global.u32 [%rd3], %r7;
    ret;
}}
"""


def sources(capability: int) -> list[bytes]:
    """Returns the kernel's PTX for each target that suits a GPU of this compute capability, newest target first."""
    return [
        f".version {version}\n.target {target}{_BODY}".encode()
        for lowest, version, target in TARGETS
        if capability >= lowest
    ]


def expected(words: list[int], seed: int) -> list[int]:
    """Returns the words that the kernel must produce from this input."""
    return [(word * _MULTIPLIER + seed) & 0xFFFFFFFF ^ index for index, word in enumerate(words)]
