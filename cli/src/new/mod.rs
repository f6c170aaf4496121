//! `weft new`: writes a vendor's plugin project.

mod project;

use crate::exit::{Failure, Result, Status};
use crate::output::Output;
use project::{File, Project};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

/// Where the Rust kit lies in a checkout of Weft.
const KIT: &str = "plugin-api/kit";
/// Peers compare this much of a fabric's name.
const MAX_NAME: usize = 12;
/// `NCCL_NET` or `NCCL_NET_PLUGIN` gives each of these a meaning already.
const RESERVED: [&str; 4] = ["weft", "socket", "ib", "none"];

/// Write the project of a new plugin, for a fabric of your own
///
/// Creates the folder NAME, with a working data path to replace, its tests, build flags and Debian
/// packaging. DEBFULLNAME and DEBEMAIL name the package's maintainer.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  weft new acme --kit ~/src/weft && make -C acme test
  weft new acme --lang c && make -C acme test")]
pub struct Args {
    /// The plugin's name, as in NCCL_NET_PLUGIN=NAME and libnccl-net-NAME.so
    #[arg(value_parser = name)]
    name: String,
    /// The language of the data path
    #[arg(long, value_name = "LANGUAGE", default_value = "rust")]
    lang: Language,
    /// For Rust: a checkout of Weft, or its git URL [default: the checkout that holds this program]
    #[arg(long, value_name = "PATH|URL")]
    kit: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Language {
    Rust,
    C,
}

/// The name must suit a file, a crate, a Debian package and NCCL's settings at once.
fn name(text: &str) -> Result<String, String> {
    let is_word = |word: &str| {
        !word.is_empty() && word.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit())
    };
    if !text.starts_with(char::is_lowercase) || !text.split('-').all(is_word) {
        return Err("use a to z, digits and single hyphens, starting with a letter and ending \
                    with no hyphen, as in acme or acme-2"
            .into());
    }
    if text.len() > MAX_NAME {
        return Err(format!("use at most {MAX_NAME} characters"));
    }
    if RESERVED.contains(&text) || weft_bundle::TRANSPORTS.iter().any(|ours| ours.name == text) {
        return Err("NCCL or Weft uses that name already; choose another".into());
    }
    Ok(text.into())
}

pub fn main(args: Args, output: &mut Output) -> Result<Status> {
    let kit = match (args.lang, &args.kit) {
        (Language::Rust, given) => dependency(given.as_deref())?,
        (Language::C, None) => String::new(),
        (Language::C, Some(_)) => {
            return Err(Failure::usage(
                "--kit is for Rust; a C project finds the kit through PKG_CONFIG_PATH",
            ));
        }
    };
    let (name, maintainer, date) = (&args.name, &maintainer(&args.name), &now());
    let files = Project { name, language: args.lang, kit: &kit, maintainer, date }.files();

    let folder = Path::new(name);
    fs::create_dir(folder).map_err(|cause| match cause.kind() {
        io::ErrorKind::AlreadyExists => Failure::usage(format!(
            "{name} exists already; move it, choose another name, or run this in another folder"
        )),
        _ => Failure::usage(format!("cannot create the folder {name}: {cause}")),
    })?;
    for file in &files {
        if let Err(cause) = write(folder, file) {
            // The folder is the one just made, and half a project would block the next attempt.
            let _ = fs::remove_dir_all(folder);
            return Err(Failure::usage(format!("cannot write {name}/{}: {cause}", file.path)));
        }
    }

    output.text(&format!(
        "Wrote {name}/, whose data path is in src/. Build and check it with `make -C {name} test`.\n"
    ))?;
    let paths: Vec<_> = files.iter().map(|file| file.path).collect();
    output.document(&serde_json::json!({ "folder": name, "files": paths }))?;
    Ok(Status::Success)
}

fn write(folder: &Path, file: &File) -> io::Result<()> {
    let path = folder.join(file.path);
    fs::create_dir_all(path.parent().unwrap_or(folder))?;
    let mode = if file.text.starts_with("#!") { 0o777 } else { 0o666 };
    let mut created = fs::File::options().write(true).create_new(true).mode(mode).open(path)?;
    created.write_all(file.text.as_bytes())
}

/// The keys of Cargo's dependency on the kit.
fn dependency(given: Option<&str>) -> Result<String> {
    // A JSON string is also a TOML string.
    let entry = |key: &str, value: &str| format!("{key} = {}", serde_json::Value::from(value));
    let kit_in = |checkout: &Path| {
        checkout.join(KIT).canonicalize().ok().filter(|kit| kit.join("Cargo.toml").is_file())
    };
    let kit: PathBuf = match given {
        Some(url) if url.contains("://") => return Ok(entry("git", url)),
        Some(path) => kit_in(path.as_ref()).ok_or_else(|| {
            Failure::usage(format!(
                "{path} has no {KIT}; give --kit the root of a checkout of Weft, or a git URL \
                 that starts with https://, ssh:// or file://"
            ))
        })?,
        None => env::current_exe().unwrap_or_default().ancestors().find_map(kit_in).ok_or_else(
            || {
                Failure::usage(
                    "a Rust project builds the kit from Weft's source; name a checkout or its \
                     git URL with --kit, or use --lang c",
                )
            },
        )?,
    };
    let not_text = || Failure::usage(format!("Cargo cannot name {}; move it", kit.display()));
    Ok(entry("path", kit.to_str().ok_or_else(not_text)?))
}

fn maintainer(name: &str) -> String {
    let env = weft_core::Env::capture();
    let line = |variable| env.get(variable).filter(|value| !value.contains(char::is_control));
    let who = line("DEBFULLNAME").map_or_else(|| format!("The {name} maintainers"), String::from);
    match line("DEBEMAIL").unwrap_or("maintainers@example.com") {
        // Debian's tools also accept the name and the address together.
        both if both.contains('<') => both.into(),
        address => format!("{who} <{address}>"),
    }
}

/// The time, as a Debian changelog writes it.
fn now() -> String {
    let mut text = [0u8; 64];
    // SAFETY: zero is a valid `tm`, and the pointer and size describe `text`. The program never
    // sets a locale, so the names are English.
    let len = unsafe {
        let mut fields = std::mem::zeroed();
        libc::gmtime_r(&libc::time(std::ptr::null_mut()), &raw mut fields);
        let format = c"%a, %d %b %Y %H:%M:%S +0000";
        libc::strftime(text.as_mut_ptr().cast(), text.len(), format.as_ptr(), &fields)
    };
    String::from_utf8_lossy(&text[..len]).into_owned()
}
