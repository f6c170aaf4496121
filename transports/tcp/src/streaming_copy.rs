//! A copy that goes past this core's caches, for bytes that the core will not use.
//!
//! Unlike an ordinary one, it does not first fetch the lines that it overwrites.

/// Whether [`copy`] is any better than an ordinary one on this architecture.
pub const IS_FASTER: bool = cfg!(target_arch = "x86_64");

/// The bytes become visible in any order, but all before the thread's next store.
///
/// # Safety
/// `destination` must be writable for the length of `source`, and apart from it.
pub unsafe fn copy(source: &[u8], destination: *mut u8) {
    const CACHE_LINE: usize = 64;
    let (head, rest) = source.split_at(destination.align_offset(CACHE_LINE).min(source.len()));
    let (lines, tail) = rest.split_at(rest.len() - rest.len() % CACHE_LINE);
    // SAFETY: the three parts make up `source`, and `head` aligns the lines, if there are any.
    unsafe {
        destination.copy_from_nonoverlapping(head.as_ptr(), head.len());
        copy_lines(lines, destination.add(head.len()));
        destination
            .add(source.len() - tail.len())
            .copy_from_nonoverlapping(tail.as_ptr(), tail.len());
    }
}

/// # Safety
/// As for [`copy`], and both the destination and the length must be whole cache lines.
#[cfg(target_arch = "x86_64")]
unsafe fn copy_lines(lines: &[u8], destination: *mut u8) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
    // SAFETY: each vector lies within both ranges, and its store is aligned. The fence comes before
    // any other access to what was stored.
    unsafe {
        for at in (0..lines.len()).step_by(size_of::<__m128i>()) {
            _mm_stream_si128(
                destination.add(at).cast(),
                _mm_loadu_si128(lines.as_ptr().add(at).cast()),
            );
        }
        _mm_sfence();
    }
}

/// # Safety
/// As for [`copy`].
#[cfg(not(target_arch = "x86_64"))]
unsafe fn copy_lines(lines: &[u8], destination: *mut u8) {
    // SAFETY: the destination is writable for this length, and apart from `lines`.
    unsafe { destination.copy_from_nonoverlapping(lines.as_ptr(), lines.len()) };
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_writes_exactly_its_range_at_any_length_and_alignment() {
        let source: Vec<u8> = (1..=200).collect();
        for (start, len) in (0..64).flat_map(|start| (0..=200).map(move |len| (start, len))) {
            let (mut memory, mut expected) = ([0; 300], [0; 300]);
            expected[start..start + len].copy_from_slice(&source[..len]);
            // SAFETY: the range lies within `memory`.
            unsafe { super::copy(&source[..len], memory.as_mut_ptr().add(start)) };
            assert_eq!(memory, expected);
        }
    }
}
