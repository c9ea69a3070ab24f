"""The kernels that write a pattern and check it, in PTX.

The 64-bit word at an address holds `address * factor ^ flip`. Addresses count from `origin`, so that no two
allocations hold the same. A block covers one tile: each thread makes four 16-byte accesses, side by side with its
neighbours', and all four are in flight at once.
"""

_ACCESSES = 4
BYTES_PER_THREAD = 16 * _ACCESSES

# A report is the count of bad words, and then the address, the expected and the found value of the first few.
KEPT_BAD_WORDS = 16
REPORT_BYTES = 8 + 24 * KEPT_BAD_WORDS

_PARAMETERS = ".param .u64 base, .param .u64 origin, .param .u64 factor, .param .u64 flip"
_WORDS = range(2 * _ACCESSES)

_PLACES = f"""
    .reg .b32 %thread, %threads, %block;
    .reg .b64 %base, %origin, %factor, %flip, %offset, %stride, %product, %next_word, %next_access;
    .reg .b64 %place<{_ACCESSES}>, %expected<{len(_WORDS)}>;

    ld.param.u64 %base, [base];
    ld.param.u64 %origin, [origin];
    ld.param.u64 %factor, [factor];
    ld.param.u64 %flip, [flip];
    cvta.to.global.u64 %base, %base;
    mov.u32 %thread, %tid.x;
    mov.u32 %threads, %ntid.x;
    mov.u32 %block, %ctaid.x;
    mul.wide.u32 %offset, %block, %threads;
    mul.lo.u64 %offset, %offset, {BYTES_PER_THREAD};
    mad.wide.u32 %offset, %thread, 16, %offset;
    mul.wide.u32 %stride, %threads, 16;
    add.u64 %place0, %base, %offset;
    add.u64 %origin, %origin, %offset;
    mul.lo.u64 %product, %origin, %factor;
    mul.lo.u64 %next_word, %factor, 8;
    mul.lo.u64 %next_access, %factor, %stride;
""" + "".join(f"    add.u64 %place{n}, %place{n - 1}, %stride;\n" for n in range(1, _ACCESSES))

_EXPECTED = "".join(
    f"""
    xor.b64 %expected{2 * n}, %product, %flip;
    add.u64 %expected{2 * n + 1}, %product, %next_word;
    xor.b64 %expected{2 * n + 1}, %expected{2 * n + 1}, %flip;
    add.u64 %product, %product, %next_access;"""
    for n in range(_ACCESSES)
)
_STORES = "".join(
    f"    st.global.v2.u64 [%place{n}], {{%expected{2 * n}, %expected{2 * n + 1}}};\n" for n in range(_ACCESSES)
)
_LOADS = "".join(f"    ld.global.v2.u64 {{%found{2 * n}, %found{2 * n + 1}}}, [%place{n}];\n" for n in range(_ACCESSES))
_COMPARISONS = "".join(
    f"""
    xor.b64 %difference, %found{word}, %expected{word};
    or.b64 %differences, %differences, %difference;"""
    for word in _WORDS
)
_REPORTS = "".join(
    f"""
    setp.eq.u64 %skip, %found{word}, %expected{word};
    @%skip bra reported{word};
    atom.global.add.u64 %slot, [%report], 1;
    setp.ge.u64 %skip, %slot, {KEPT_BAD_WORDS};
    @%skip bra reported{word};
    mad.lo.u64 %slot, %slot, 24, %report;
    mad.lo.u64 %address, %stride, {word // 2}, %origin;
    add.u64 %address, %address, {8 * (word % 2)};
    st.global.u64 [%slot+8], %address;
    st.global.u64 [%slot+16], %expected{word};
    st.global.u64 [%slot+24], %found{word};
reported{word}:"""
    for word in _WORDS
)

SOURCE = f"""
.visible .entry fill({_PARAMETERS})
{{{_PLACES}{_EXPECTED}
{_STORES}
    ret;
}}

.visible .entry check({_PARAMETERS}, .param .u64 report)
{{
    .reg .b64 %found<{len(_WORDS)}>, %difference, %differences, %report, %slot, %address;
    .reg .pred %skip;
{_PLACES}{_LOADS}{_EXPECTED}
    mov.u64 %differences, 0;{_COMPARISONS}
    setp.eq.u64 %skip, %differences, 0;
    @%skip bra done;

    ld.param.u64 %report, [report];
    cvta.to.global.u64 %report, %report;{_REPORTS}
done:
    ret;
}}
"""
