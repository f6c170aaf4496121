//! How a copy to the GPU is cut into calls of the driver.
//!
//! A copy promises no order, so the last word of each line, which is LL128's flag, goes in a later
//! call than the rest. That also avoids plain copies. The driver gives those of up to 24 KiB to the
//! compute engine, where they wait about 2 ms for the application's time slice to end. A copy of
//! several separate rows goes to a copy engine, and so does any copy out. A write of one word goes
//! to whichever engine its stream used last.

use weft_core::LINE;

const FLAG: usize = size_of::<u64>();
/// The driver treats a single row as a plain copy.
const MIN_ROWS: usize = 2;

/// One call. Offsets count from the start of the copy, on both sides.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// `width` bytes of each of `rows` lines.
    Rows { offset: usize, width: usize, rows: usize },
    /// Reads the first byte, which moves the stream to a copy engine.
    Peek,
    /// One aligned word of 4 or 8 bytes.
    Word { offset: usize, width: usize },
    /// All of it.
    Plain,
}

/// The calls for `len` bytes to `address`, in the order in which they must take effect.
pub fn plan(address: u64, len: usize) -> Vec<Step> {
    let lines = |offset, rows| {
        let flags = Step::Rows { offset: offset + LINE - FLAG, width: FLAG, rows };
        [Step::Rows { offset, width: LINE - FLAG, rows }, flags]
    };
    if len == 0 {
        return Vec::new();
    }
    if len >= MIN_ROWS * LINE {
        // The rest goes as two more lines that end with it, and so repeat some bytes.
        let rest = (!len.is_multiple_of(LINE)).then(|| lines(len - MIN_ROWS * LINE, MIN_ROWS));
        return lines(0, len / LINE).into_iter().chain(rest.into_iter().flatten()).collect();
    }
    match [8, 4].into_iter().find(|&width| (address as usize | len).is_multiple_of(width)) {
        Some(width) => {
            let words = (0..len).step_by(width).map(|offset| Step::Word { offset, width });
            std::iter::once(Step::Peek).chain(words).collect()
        }
        None => vec![Step::Plain],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For each byte, the first step that writes it. A step that writes outside the copy panics.
    fn first_writes(address: u64, len: usize) -> Vec<usize> {
        let mut first = vec![None; len];
        for (index, step) in plan(address, len).into_iter().enumerate() {
            let (offset, width, rows) = match step {
                Step::Rows { offset, width, rows } => (offset, width, rows),
                Step::Word { offset, width } => {
                    assert!((address as usize + offset).is_multiple_of(width));
                    (offset, width, 1)
                }
                Step::Peek => continue,
                Step::Plain => (0, len, 1),
            };
            for row in 0..rows {
                for byte in &mut first[offset + row * LINE..][..width] {
                    byte.get_or_insert(index);
                }
            }
        }
        first.into_iter().map(|step| step.expect("every byte is written")).collect()
    }

    #[test]
    fn exactly_the_destination_is_written_at_every_alignment() {
        for address in 0..8 {
            (0..5 * LINE).for_each(|len| assert_eq!(first_writes(address, len).len(), len));
        }
    }

    #[test]
    fn words_stay_whole_and_flags_follow_their_lines() {
        for len in (FLAG..=5 * LINE).step_by(FLAG) {
            let first = first_writes(0, len);
            assert!(first.chunks(FLAG).all(|word| word.iter().all(|&step| step == word[0])));
            for line in first.as_chunks::<LINE>().0 {
                assert!(line[..LINE - FLAG].iter().all(|&step| step < line[LINE - 1]), "{len}");
            }
        }
    }
}
