//! `section room`.

use clap::{Args, Subcommand};
use section::Result;
use section::api::{ListRooms, RoomStatus, SetRoom};
use section::policy::capability::words;
use serde_json::json;

use crate::app::{App, Target};
use crate::args::FsArg;
use crate::output::Text;

#[derive(Args)]
pub(crate) struct Room {
    #[command(flatten)]
    fs: FsArg,
    room: String,
}

#[derive(Subcommand)]
#[command(defer = true)]
pub(crate) enum Command {
    /// Say who is in a room; this replaces its roster, and applies at once
    Set {
        #[command(flatten)]
        room: Room,
        #[arg(value_name = "MEMBER")]
        members: Vec<String>,
    },
    /// Say whether a room is open, what its floor allows you, and who narrows it
    Status(Room),
    /// List the rooms
    List(FsArg),
    /// Remove a room; mounts in it close
    Remove(Room),
}

fn state(room: &RoomStatus) -> String {
    match &room.closed {
        Some(reason) => format!("closed: {reason}"),
        None if room.empty => "open, but its floor allows nothing".to_owned(),
        None => "open".to_owned(),
    }
}

fn describe(text: &mut Text, room: &RoomStatus) {
    text.line(format_args!("Room {} is {}", room.name, state(room)));
    text.line(format_args!("Members: {}", words(&room.members)));
    for line in &room.floor {
        let paths = line
            .scope
            .iter()
            .map(ToString::to_string)
            .chain(line.in_part.iter().map(|scope| format!("part of {scope}")));
        let paths = if line.allowed { words(paths) } else { "nothing".to_owned() };
        let narrowed = if line.narrowed_by.is_empty() {
            String::new()
        } else {
            format!("  (narrowed by {})", words(&line.narrowed_by))
        };
        text.line(format_args!("  {:<10}  {paths}{narrowed}", line.capability));
    }
}

fn print_status(app: &App, target: &Target, name: String) -> Result<()> {
    let room = target.client.call(ListRooms { fs: target.fs, name: Some(name) })?.pop();
    app.out.print(&json!({ "room": room }), |text| {
        if let Some(room) = &room {
            describe(text, room);
        }
    })
}

impl Room {
    fn set(&self, app: &App, members: Option<Vec<String>>) -> Result<Target> {
        let target = app.target(&self.fs.fs)?;
        target.client.call(SetRoom { fs: target.fs, name: self.room.clone(), members })?;
        Ok(target)
    }
}

impl Command {
    pub(crate) fn run(self, app: &App) -> Result<()> {
        match self {
            Self::Set { room, members } => print_status(app, &room.set(app, Some(members))?, room.room),
            Self::Status(room) => print_status(app, &app.target(&room.fs.fs)?, room.room),
            Self::Remove(room) => {
                room.set(app, None)?;
                app.out.print(&json!({ "removed": room.room }), |text| {
                    text.line(format_args!("Removed room {}.", room.room))
                })
            }
            Self::List(fs) => {
                let target = app.target(&fs.fs)?;
                let rooms = target.client.call(ListRooms { fs: target.fs, name: None })?;
                let rows = rooms.iter().map(|room| [room.name.clone(), words(&room.members), state(room)]);
                app.out.print(&json!({ "rooms": rooms }), |text| {
                    text.table(["ROOM", "MEMBERS", "STATE"], rows, "There are no rooms.")
                })
            }
        }
    }
}
