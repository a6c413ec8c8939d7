from nearkin.cli.app import launch

launch()
