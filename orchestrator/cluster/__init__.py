"""These modules are what the processes of a deployment share: their messages, their folders and their use of Ray.

    launcher --pipe--> controller --Ray--> one actor a rank         start-up and supervision
                       controller <-ZeroMQ-> each replica's leader  requests and tokens

Each process has its own package: `launcher`, `controller`, and `node` for the actors and `kimi-launch join`.
"""
