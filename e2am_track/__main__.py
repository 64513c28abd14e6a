from e2am_track.cli import main

if __name__ == "__main__":
    main()
