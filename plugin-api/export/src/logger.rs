//! Carries log events and panics to NCCL's logger.

use std::ffi::{CStr, CString, c_int};
use std::fmt::{self, Write};
use std::sync::{Mutex, Once};
use tracing::field::Field;
use tracing::{Dispatch, Event, Level, Metadata, Subscriber, span};
use weft_abi::{LOG_INFO, LOG_WARN, Logger, SUBSYSTEM_ALL, SUBSYSTEM_INIT, SUBSYSTEM_NET};
use weft_core::PerProcess;
use weft_core::lock;

/// NCCL cuts lines near 1024 bytes, its own prefix included, and the remedy comes last.
const LINE_BYTES: usize = 800;

/// The logger and the net name. Held during a call, so that none is running once `detach` returns.
static OUTPUT: PerProcess<Mutex<(Logger, &CStr)>> = PerProcess::new(Mutex::default);

/// Sends everything that this library logs to `logger`, each line marked `NET/name`.
pub fn attach(logger: Logger, name: &'static CStr) {
    static ROUTE: Once = Once::new();
    *lock(OUTPUT.get()) = (logger, name);
    ROUTE.call_once(|| {
        weft_core::log::route_to(Dispatch::new(NcclSubscriber));
        // A cdylib has its own copy of the standard library, so a Rust host keeps its own hook.
        std::panic::set_hook(Box::new(|panic| {
            let cause = panic.payload_as_str().unwrap_or("a panic");
            let (file, line) = panic.location().map_or(("", 0), |at| (at.file(), at.line()));
            let text = format!("internal error: {cause}; please report this bug with the log");
            write(LOG_WARN, file, line, &text);
        }));
    });
}

/// Forgets the logger, whose library may be unloaded once it has no communicator.
pub fn detach() {
    lock(OUTPUT.get()).0 = None;
}

fn write(level: c_int, file: &str, line: u32, text: &str) {
    let output = lock(OUTPUT.get());
    let (Some(logger), name) = *output else { return };
    // NCCL's default mask hides a line that is flagged only NET.
    let flags = if level == LOG_WARN { SUBSYSTEM_ALL } else { SUBSYSTEM_INIT | SUBSYSTEM_NET };
    let file = c_string(file);
    for piece in text.lines().flat_map(pieces).map(c_string) {
        let (format, line) = (c"NET/%s: %s".as_ptr(), line as c_int);
        // SAFETY: the logger is the live one that `init` was given, and the format's two
        // conversions get two C strings.
        unsafe { logger(level, flags, file.as_ptr(), line, format, name.as_ptr(), piece.as_ptr()) };
    }
}

/// Cuts `text` into pieces of at most [`LINE_BYTES`], after a space where there is one.
fn pieces(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let mut end = text.floor_char_boundary(LINE_BYTES);
        if end < text.len() {
            end = text[..end].rfind(' ').map_or(end, |space| space + 1);
        }
        let piece;
        (piece, text) = text.split_at(end);
        (!piece.is_empty()).then_some(piece)
    })
}

/// `text` for C, with any NUL made visible.
pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

/// Passes on events. NCCL's log has no place for spans.
struct NcclSubscriber;

impl Subscriber for NcclSubscriber {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::INFO
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            // Only a broken `Debug` fails, and then half a line is better than none.
            let _ = match field.name() {
                "message" => write!(text, "{value:?}"),
                name => write!(text, " {name}={value:?}"),
            };
        });
        let source = event.metadata();
        let level = if *source.level() <= Level::WARN { LOG_WARN } else { LOG_INFO };
        write(level, source.file().unwrap_or_default(), source.line().unwrap_or_default(), &text);
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_line_is_cut_into_pieces_that_lose_nothing() {
        for text in ["interface ".repeat(300), "€".repeat(1000), "short".into()] {
            assert!(pieces(&text).all(|piece| piece.len() <= LINE_BYTES));
            assert_eq!(pieces(&text).collect::<String>(), text);
        }
        assert!(pieces(&"eth0.7 ".repeat(300)).all(|piece| piece.starts_with("eth0.7")));
    }
}
