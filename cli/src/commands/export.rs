//! `section fs export`.

use std::path::{Path, PathBuf};

use clap::Args;
use section::base::text::count;
use section::client::mounts::MountRecord;
use section::{Code, Error, Result};

use crate::app::App;
use crate::typed_path;

#[derive(Args)]
pub(crate) struct Export {
    /// A new or empty directory
    dest: PathBuf,
    /// The working copy, by its FS or by where it is or was attached [default: the one here, or your only one]
    #[arg(long, value_name = "FS|DIR")]
    from: Option<String>,
}

impl Export {
    /// Goes by the mount store alone, so that it works with no mount and no grant.
    fn find_copy<'a>(&self, app: &'a App) -> Result<&'a MountRecord> {
        let word = self.from.as_deref();
        let path = app.resolve(Path::new(word.unwrap_or(".")))?;
        let copies = || app.mounts.iter().filter(|copy| copy.at.is_none());
        let named = |copy: &&MountRecord| word.is_some_and(|word| copy.is_of(word));
        let here = typed_path::copy_around(&path, &app.mounts)
            .or_else(|| copies().find(|copy| path.starts_with(&copy.local_root) && app.check_own(copy).is_ok()));
        let means_a_path = word.is_none_or(|word| app.spells_a_path(word)) && !copies().any(|copy| named(&copy));
        if means_a_path && let Some(copy) = here {
            app.check_own(copy)?;
            return Ok(copy);
        }
        let login = app.client()?.login;
        let own: Vec<_> = copies()
            .filter(|copy| copy.installation_id == login.installation_id && (word.is_none() || named(copy)))
            .collect();
        match own[..] {
            [only] => Ok(only),
            [] => Err(Error::new(Code::NotAttached, format!("{} has no such working copy", login.name))
                .next("check `--as` and `--from`")),
            _ => Err(Error::invalid(format!("{} has {} working copies", login.name, own.len()))
                .next("choose one with `--from FS`")),
        }
    }

    pub(crate) fn run(self, app: &App) -> Result<()> {
        let (copy, dest) = (self.find_copy(app)?, app.resolve(&self.dest)?);
        let report = section_mountd::export(&app.home, copy, &dest)?;
        app.out.print(&report, |text| {
            text.line(format_args!("Exported {} to {}", count(report.exported.len(), "path"), report.dest));
            for (paths, why) in [
                (&report.deleted, "Deleted in the working copy:"),
                (&report.unreadable, "Only moved, and not to be had from the authority:"),
                (&report.incomplete, "Exported, though a write to them was lost:"),
                (&report.ignored, "Ignored, and not exported:"),
            ] {
                if !paths.is_empty() {
                    text.line(why);
                }
                text.some(paths, 20, |text, path| text.line(format_args!("  {path}")));
            }
            if !report.partial.is_empty() {
                text.line("Only what was written, since the rest is not to be had from the authority:");
            }
            text.some(&report.partial, 20, |text, file| {
                text.line(format_args!(
                    "  {}: in {}; {} names the missing bytes",
                    file.path, file.written, file.missing
                ))
            });
            if report.withheld_count > 0 {
                text.line(format_args!("{} not exported in this room.", count(report.withheld_count, "more path")));
            }
        })
    }
}
