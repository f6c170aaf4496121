//! `weft top`: a live view of this host's ranks.

use super::summary::Summary;
use super::{HostSnapshot, metrics, screen};
use crate::exit::{Failure, Result, Status};
use crate::output::Output;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use std::io::{self, IsTerminal};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use weft_metrics::Source;

/// Each refresh then finds a new snapshot.
const REFRESH: Duration = weft_metrics::INTERVAL.saturating_mul(2);
/// Finding new ranks reads every descriptor on the host, so only one refresh in this many does.
const SEARCH_EVERY: u64 = 3;
const PAGE: usize = 10;

static TERMINATED: AtomicBool = AtomicBool::new(false);

/// Watch this host's ranks, their rails and their oldest pending requests
///
/// Shows the processes of your own user, or all of them to root. With --json, prints one snapshot.
#[derive(clap::Args)]
#[command(after_help = "\
Keys: the arrows, Page Up and Page Down scroll the rails; q quits.

Examples:
  weft top
  ssh -t node7 weft top
  weft top --json")]
pub struct Args {}

pub fn main(Args {}: Args, output: &mut Output) -> Result<Status> {
    if output.json {
        return metrics::print(output);
    }
    if !io::stdout().is_terminal() {
        return Err(Failure::usage(
            "top needs a terminal; use `ssh -t`, or print one snapshot with `weft top --json`",
        ));
    }
    extern "C" fn terminate(_: libc::c_int) {
        TERMINATED.store(true, Relaxed);
    }
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // SAFETY: the handler only stores to an atomic. It lets us put the terminal back.
        unsafe { libc::signal(signal, terminate as *const () as libc::sighandler_t) };
    }
    let watched = ratatui::try_init().and_then(|mut terminal| watch(&mut terminal));
    let restored = ratatui::try_restore();
    watched.and(restored).map_err(|cause| Failure::usage(format!("cannot run top: {cause}")))?;
    Ok(Status::Success)
}

fn watch(terminal: &mut DefaultTerminal) -> io::Result<()> {
    let (mut sources, mut before, mut scroll) = (Vec::new(), HostSnapshot::default(), 0);
    for refresh in 0.. {
        if refresh % SEARCH_EVERY == 0 || before.engines.is_empty() {
            sources = Source::all().map_err(io::Error::other)?;
        }
        let (host, start) = (HostSnapshot::of(&sources), Instant::now());
        let summary = Summary::new(&host, &before);
        while let Some(left) = REFRESH.checked_sub(start.elapsed()) {
            terminal.draw(|frame| screen::draw(frame, &summary, &mut scroll))?;
            let event = event::poll(left)?.then(event::read).transpose()?;
            if TERMINATED.load(Relaxed) {
                return Ok(());
            }
            let Some(Event::Key(key)) = event else { continue };
            scroll = match key.code {
                KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(()),
                KeyCode::Up => scroll.saturating_sub(1),
                KeyCode::Down => scroll + 1,
                KeyCode::PageUp => scroll.saturating_sub(PAGE),
                KeyCode::PageDown => scroll + PAGE,
                _ => scroll,
            };
        }
        before = host;
    }
    Ok(())
}
